"""Runs users' patterns, schemas and functions in a subprocess, where they cannot stall a server.

It limits time, but is no security boundary: a Python grader runs as the server's user. It is
not `core.isolation`, whose helpers are reused by other calls, have the server's secrets in their
environment, and limit only CPU time, which a grader that waits does not use.
"""

import asyncio
import json
import sys
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.targets.local import replica_environment


class Sandbox:
    def __init__(self) -> None:
        self._process: asyncio.subprocess.Process | None = None
        self._lock = asyncio.Lock()

    async def call(self, function: str, seconds: float, *arguments: Any) -> float:
        """Call a function of `sandbox_main`, and raise if it fails or takes too long."""
        async with self._lock:
            process = self._process = self._process or await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__name__}_main"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                env=replica_environment(),
            )
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps([function, seconds, arguments]).encode() + b"\n")
            if not (line := await process.stdout.readline()):
                await process.wait()
                self._process = None  # The calls that are waiting must not be blamed for this one.
        result = json.loads(line) if line else f"it took over {seconds:g} seconds, or crashed"
        if isinstance(result, str):
            raise ModelyardError(Code.INVALID_FILE, f"{result}.", "Fix it, and run the eval again.")
        return float(result)

    async def close(self) -> None:
        if process := self._process:
            if process.returncode is None:
                process.kill()
            await process.communicate()
