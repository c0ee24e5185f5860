"""What the fidelity check says of real models, and of a file that was converted wrongly."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from benchmarks import harness
from modelyard.core import machine

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_wrong_rope(folder: Path) -> Path:
    needed = ["*.json", "*.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(SMOL, allow_patterns=needed), folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 10_000}))
    return folder


def main() -> None:
    print(f"{machine.hardware()}\n")
    harness.print_header("Model", "Quant", "Engine", "Short prompts", "Long prompts", "Verdict")
    with harness.modelyard() as (_, client, _), tempfile.TemporaryDirectory() as scratch:

        def measure(source: str | Path, quant: str, engine: str, **keys: Any) -> None:
            checks = harness.UNCHECKED | {"fidelity": {}}
            release = client.release(source, quant=quant, engine=engine, checks=checks, **keys)
            found = release.checks["fidelity"]
            figures = (f"{found.metrics[name]:.2g}" for name in ("kl", "long_kl"))
            harness.print_row(release.model, quant, engine, *figures, found.verdict)
            client.teardown(release.id)

        measure(SMOL, "q8_0", "openvino")
        measure(SMOL, "q8_0", "llamacpp")
        measure(SMOL, "q4_0", "llamacpp", calibration={"method": "none"})
        wrong = with_wrong_rope(Path(scratch, "wrong-rope"))
        measure(wrong, "q8_0", "llamacpp", original=SMOL, context=256)
        measure("distilbert/distilgpt2", "q8_0", "llamacpp")


if __name__ == "__main__":
    main()
