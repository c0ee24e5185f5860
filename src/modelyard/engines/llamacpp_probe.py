"""A diagnostic that reports which SIMD instructions a user's own llama-server was built with."""

import shutil
import sys
from pathlib import Path

from modelyard.core.machine import SIMD_FLAGS

_LIBRARY_PROBE = """
import ctypes, sys
has = lambda name: getattr(ctypes.CDLL(sys.argv[1]), "ggml_cpu_has_" + name.lower(), int)()
print(" | ".join(f"{name} = {has(name)}" for name in sys.argv[2:]))
"""


def llama_server_probe(program: Path) -> list[str]:
    """Return a command that probes the user's own llama-server.

    Its build flags are in a ggml-cpu library beside it. A build with several variants of that
    library picks one at run time, so it only has to load.
    """
    found = shutil.which(program)
    bin_folder = Path(found or program).resolve().parent
    libraries = [
        file
        for folder in (bin_folder, bin_folder.parent / "lib")
        for file in folder.glob("*ggml-cpu.*")
    ]
    if not (found and libraries):
        return [str(program), "--version"]
    return [sys.executable, "-c", _LIBRARY_PROBE, str(libraries[0]), *SIMD_FLAGS]
