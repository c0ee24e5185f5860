"""K-quant support through llama.cpp's `llama-quantize`, since `gguf` cannot write K-quants."""

import re
import shutil
import subprocess
from collections import deque
from pathlib import Path

from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Progress

PROGRAM = "llama-quantize"


def find_quantizer(tools: Path) -> str | None:
    return shutil.which(PROGRAM) or shutil.which(PROGRAM, path=tools / "bin")


def missing_quantizer(quant: str) -> ModelyardError:
    return ModelyardError(
        Code.TOOL_MISSING,
        f"{quant} requires {PROGRAM}, which is not on the server's PATH.",
        "Add --yes to install it from conda-forge into the home, or use --quant q5_0 or q4_0.",
    )


async def install_quantizer(tools: Path) -> None:
    import rattler  # slow to import, and needed once

    try:
        records = await rattler.solve(
            ["conda-forge"],
            ["llama.cpp * *cpu*"],
            gateway=rattler.Gateway(cache_dir=tools / ".cache" / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, tools, tools / ".cache" / "packages", show_progress=False)
    except Exception as error:  # its errors share no base class
        raise ModelyardError(
            Code.NETWORK_FAILED,
            f"Could not install llama.cpp from conda-forge: {' '.join(str(error).split()):.300}",
            f"Check the network, or put {PROGRAM} on the server's PATH.",
        ) from None


def requantize(
    program: str,
    source: Path,
    file: Path,
    quant: str,
    progress: Progress,
    importance_matrix: Path | None = None,
) -> None:
    # The matrix's path is written into the file, so it is relative, to keep the digest stable.
    options = ["--imatrix", importance_matrix.name] if importance_matrix else []
    paths = (str(path.absolute()) for path in (source, file))
    command = [str(Path(program).absolute()), *options, *paths, quant.upper(), str(machine.cores())]
    last_lines: deque[str] = deque(maxlen=3)
    with subprocess.Popen(
        command,
        cwd=importance_matrix.parent if importance_matrix else None,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            last_lines.append(line.strip())
            if match := re.match(r"\[\s*(\d+)/\s*(\d+)\]\s+(\S+)", line):
                progress(int(match[1]) / int(match[2]), match[3])
    if process.returncode:
        raise ModelyardError(
            Code.JOB_FAILED,
            f"{PROGRAM} exited with status {process.returncode}: {' '.join(last_lines)}",
            "Use a newer llama.cpp, or --quant q5_0 or q4_0, which need no other program.",
        )
