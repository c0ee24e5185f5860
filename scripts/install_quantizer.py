"""Installs `llama-quantize` under the folder given, for an image that has no server yet."""

import asyncio
import sys
from pathlib import Path

from modelyard.packaging.gguf.requantize import install_quantizer

if __name__ == "__main__":
    asyncio.run(install_quantizer(Path(sys.argv[1])))
