"""A suite's baselines, stored in one file beside it so that both go in version control."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from modelyard.core import machine
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_bytes, sha256_of, writing
from modelyard.core.text import json_object, pluralize
from modelyard.core.validation import parse
from modelyard.doctor import gpu
from modelyard.schemas.regression import Baselines

_PACKAGES = (
    "modelyard",
    "numpy",
    "onnxruntime",
    "openvino",
    "tokenizers",
    "torch",
    "transformers",
    "xllamacpp",
)


def file_for(suite: Path) -> Path:
    return suite.with_suffix(".baselines.json")


def read(suite: Path) -> Baselines:
    if not (file := file_for(suite)).exists():
        return Baselines()
    try:
        return parse(Baselines, json_object(read_bytes(file), str(file)))
    except ModelyardError as error:
        hint = "Restore it, or delete it and accept new baselines."
        raise ModelyardError(
            Code.INVALID_FILE, f"{file} cannot be used. {error.message}", hint
        ) from None


def write(suite: Path, baselines: Baselines) -> None:
    with writing(file_for(suite)) as file:
        file.write(baselines.model_dump_json(indent=1) + "\n")


def kind_of_hardware() -> str:
    """Describe what must match for timings to be comparable. Memory and drivers need not."""
    hardware = machine.hardware()
    return ", ".join(
        (
            hardware.processor,
            *machine.simd_extensions()[:1],
            pluralize(hardware.cores, "core"),
            hardware.system,
            *gpu.driver_versions(),
        )
    )


def facts() -> dict[str, str]:
    """Return the hardware and software versions that a run records."""
    found = {
        "hardware": str(machine.hardware()),
        "kernel": platform.release(),
        "python": platform.python_version(),
        "modelyard's code": _code_digest(),
    }
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {f"driver of {name}": driver for name, driver in gpu.driver_versions().items()}


@cache
def _code_digest() -> str:
    """Hash Modelyard's own source, which can change while its version number does not."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest_of([sha256_of(file) for file in files])[:12]


def changes(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """List the facts that differ. Missing ones are skipped, as a case may have stopped early."""
    return [
        f"{name}: {before[name]} to {now[name]}"
        for name in now
        if before.get(name, now[name]) != now[name]
    ]
