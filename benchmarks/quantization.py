"""Calibrated quantization beside plain rounding and llama-quantize, by fidelity and by PIQA.

The peer is llama-quantize with an importance matrix, which llama-imatrix measures on the same kind
and amount of text that we calibrate on. No calibration text comes from the check's prompts or PIQA.
PIQA takes minutes for each row, so it scores only the rows that name one quantization with GPTQ.

Usage: python -m benchmarks.quantization [--model 135M] [--piqa CASES] [QUANT:METHOD ...]
"""

import argparse
import asyncio
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import openai
from huggingface_hub import snapshot_download

from benchmarks import harness, piqa
from modelyard import Client
from modelyard.core import machine
from modelyard.core.progress import ignore_progress
from modelyard.packaging import to_gguf
from modelyard.packaging.calibration_prompts import CALIBRATION_PROMPTS
from modelyard.packaging.gguf.requantize import find_quantizer, install_quantizer
from modelyard.packaging.sources.view import CheckpointView
from modelyard.schemas.calibration import TEXT_SIZES

PEER = "llama-quantize"
ROWS = [f"{quant}:{method}" for quant in ("q4_0", "q5_0") for method in ("none", PEER, "gptq")]
TOOLS = Path(__file__).parents[1] / ".tools"


def peer_file(model: str, quant: str, client: Client, url: str, home: Path) -> Path:
    """Quantize with llama.cpp's own programs. The importance matrix is measured once."""
    if not find_quantizer(TOOLS):
        asyncio.run(install_quantizer(TOOLS))
    programs, folder = Path(str(find_quantizer(TOOLS))).parent, home / "peer"
    source, matrix = folder / "model.gguf", folder / "imatrix.gguf"

    def run(program: str, *arguments: object) -> None:
        subprocess.run([programs / program, *map(str, arguments)], check=True, capture_output=True)

    if not matrix.exists():
        folder.mkdir()
        checkpoint = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
        to_gguf.convert(CheckpointView(Path(checkpoint)), "f32", folder, ignore_progress)
        (text := folder / "text").write_text(asyncio.run(peer_text(model, client, url)))
        options = ("--parse-special", "--no-ppl", "-c", 512, "-t", machine.cores())
        run("llama-imatrix", "-m", source, "-f", text, "-o", matrix, *options)
    same_types = ("--pure", "--token-embedding-type", "q8_0")  # So the sizes are equal.
    file = folder / f"{quant}.gguf"
    run(PEER, "--imatrix", matrix, *same_types, source, file, quant.upper())
    return file


async def peer_text(model: str, client: Client, url: str) -> str:
    """Return the model's replies to our calibration prompts, in its chat format."""
    keys = {"engine": "openvino", "checks": harness.UNCHECKED}
    writer = harness.release(client, model, name="writer", **keys)
    sequences, held_out, length = TEXT_SIZES["gptq"]
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=harness.KEY) as api:
        slots = asyncio.Semaphore(writer.slots or 1)

        async def chat(seed: int, prompt: str) -> str:
            async with slots:
                reply = await api.chat.completions.create(
                    model="writer",
                    messages=[{"role": "user", "content": prompt}],
                    max_tokens=length,
                    temperature=1,
                    seed=seed,
                )
            turns = {"user": prompt, "assistant": reply.choices[0].message.content}
            return "".join(
                f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns.items()
            )

        prompts = CALIBRATION_PROMPTS[: sequences - held_out]
        chats = await asyncio.gather(*(chat(*each) for each in enumerate(prompts)))
    client.teardown(writer.id)
    return "".join(chats)


def piqa_accuracy(release: str, url: str, file: Path) -> str:
    argv = [sys.executable, "-m", "modelyard", "eval", release, file, "--json"]
    output, _ = piqa.timed_run(argv, MODELYARD_URL=url, MODELYARD_API_KEY=harness.KEY)
    return f"{json.loads(output)['metrics']['score']:.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=["q8_0:none", *ROWS, "auto:gptq"])
    parser.add_argument("--model", default="135M", choices=("135M", "360M", "1.7B"))
    parser.add_argument("--piqa", type=int, default=1838, help="the first N cases; 0 for none")
    options = parser.parse_args()
    model = f"HuggingFaceTB/SmolLM2-{options.model}-Instruct"
    print(f"{machine.hardware()}\n")
    harness.print_header("Quant", "Method", "MB", "KL", "Long prompts", "PIQA", "Packaging")
    with harness.modelyard() as (server, client, home):
        if options.piqa:
            piqa.write_files(home)
            cases = (home / "piqa.jsonl").read_text().splitlines(keepends=True)
            (home / "piqa.jsonl").write_text("".join(cases[: options.piqa]))
        for quant, method in (row.split(":") for row in options.rows):
            source, keys = model, {"quant": quant, "calibration": {"method": method}}
            if method == PEER:
                source = str(peer_file(model, quant, client, server.url, home))
                keys = {"original": model}
            # With a loose limit, every release is served, and all are measured on as many tokens.
            limit: dict[str, Any] = {} if quant == "auto" else {"max_kl": 1}
            checks = harness.UNCHECKED | {"fidelity": limit}
            release = harness.release(
                client, source, name="small", engine="openvino", checks=checks, **keys
            )
            assert release.artifact
            m = release.checks["fidelity"].metrics
            seconds = next(stage.seconds for stage in release.stages if stage.name == "package")
            print(release.artifact.method, release.candidates, m, file=sys.stderr, flush=True)
            is_scored = options.piqa and method == "gptq" and quant != "auto"
            harness.print_row(
                quant,
                method,
                f"{release.artifact.bytes / 1e6:.1f}",
                f"{m['kl']:.3f} ({m['kl_low']:.3f} to {m['kl_high']:.3f})",
                f"{m['long_kl']:.3f}",
                piqa_accuracy(release.id, server.url, home / "piqa.jsonl") if is_scored else "",
                "" if method == PEER else f"{seconds:.0f} s",
            )


if __name__ == "__main__":
    main()
