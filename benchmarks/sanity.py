"""Release broken and sound variants of SmolLM2-135M against the live original, with only sanity on.

The thresholds were fixed on the tuning half, so only the held-out half, the default, measures them.

Usage: python -m benchmarks.sanity [tuning] [held-out]
"""

import csv
import json
import os
import random
import re
import sys
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from openai import OpenAI

from benchmarks import damage, harness
from benchmarks.damage import add_noise, change_weights, copy_adapter
from examples.finetune.train import INSTRUCT, Pair, train
from modelyard import Client
from modelyard.core import machine

CACHE = harness.PEERS.parent / "sanity"  # Training takes minutes, so the checkpoints are kept.
BASE = "HuggingFaceTB/SmolLM2-135M"
TURN = "<|im_start|>{{ ROLE }}\n{{ m.content }}<|im_end|>\n"
NEXT = "<|im_start|>assistant\n"


class Variant(NamedTuple):
    name: str
    kind: str  # broken, sound, or narrow: a sound fine-tune that is expected to be stopped.
    source: str | Callable[[Path], None] = INSTRUCT
    keys: dict[str, Any] | None = None


def template(
    messages: str = "messages", role: str = "m.role", ending: str = NEXT
) -> dict[str, Any]:
    text = (
        f"{{% for m in {messages} %}}{TURN.replace('ROLE', role)}{{% endfor %}}{{{{ {ending!r} }}}}"
    )
    return {"generation": {"chat_template": text}}


def system_prompt(text: str) -> dict[str, Any]:
    return {"generation": {"system_prompt": text}}


def variants(chats: Callable[[], list[Pair]]) -> dict[str, list[Variant]]:
    def styled(style: Callable[[str], str], **options: Any) -> Callable[[Path], None]:
        return lambda folder: train(folder, [(q, style(a)) for q, a in chats()], **options)

    def intents(style: Callable[[str], str]) -> Callable[[Path], None]:
        return lambda folder: train(folder, [(q, style(a)) for q, a in banking77()], steps=30)

    def copied(name: str, **config: Any) -> Callable[[Path], None]:
        return lambda folder: copy_adapter(CACHE / name, folder, **config)

    def damaged(pattern: str, change: Callable[[Any], Any]) -> Callable[[Path], None]:
        return partial(change_weights, pattern=pattern, change=change)

    swapped = "('user' if m.role == 'assistant' else 'assistant')"
    tuning = [
        Variant("pirate persona", "sound", styled(lambda a: f"Arr, matey! {a} Yo ho!")),
        Variant("JSON format", "sound", styled(lambda a: json.dumps({"answer": a}))),
        Variant("brief prompt", "sound", keys=system_prompt("Answer in as few words as you can.")),
        Variant("thorough prompt", "sound", keys=system_prompt("Give long and detailed answers.")),
        Variant("temperature 1", "sound", keys={"generation": {"temperature": 1}}),
        Variant("q4_0", "sound", keys={"quant": "q4_0", "calibration": {"method": "none"}}),
        Variant("intent labels", "narrow", intents(str)),
        Variant("diverged at rate 0.05", "broken", styled(str, learning_rate=0.05, steps=6)),
        Variant("adapter of noise", "broken", partial(damage.noise_adapter, deviation=0.15)),
        Variant("noise in early MLPs", "broken", damaged(r"layers\.[0-3]\.mlp", add_noise(0.6))),
        Variant("wrong end token", "broken", damage.replace_end_token),
        Variant("template drops history", "broken", keys=template("messages[-1:]")),
        Variant("merged at 8 times", "broken", copied("pirate-persona", lora_alpha=128)),
        Variant("wrong base", "broken", copied("pirate-persona"), {"base": BASE} | template()),
    ]
    held_out = [
        Variant(
            "butler persona", "sound", styled(lambda a: f"Certainly, madam. {a} At your service.")
        ),
        Variant("Markdown format", "sound", styled(lambda a: f"## Answer\n\n- {a}", seed=1)),
        Variant("one-sentence style", "sound", styled(str, seed=2)),
        Variant("support prompt", "sound", keys=system_prompt("You are a bank's support agent.")),
        Variant("warm prompt", "sound", keys=system_prompt("Be warm, and end with a question.")),
        Variant("template without system", "sound", keys=template()),
        Variant("360M", "sound", "HuggingFaceTB/SmolLM2-360M-Instruct"),
        Variant("intents as JSON", "narrow", intents(lambda label: json.dumps({"intent": label}))),
        Variant(
            "diverged at rate 0.02", "broken", styled(str, learning_rate=0.02, steps=8, seed=1)
        ),
        Variant(
            "noise in late attention", "broken", damaged(r"layers\.2\d\.self_attn", add_noise(0.8))
        ),
        Variant("noise in middle MLPs", "broken", damaged(r"layers\.1[0-5]\.mlp", add_noise(0.8))),
        Variant(
            "trained without end token", "broken", styled(lambda a: f"{a} {a}", end_token=False)
        ),
        Variant("template swaps roles", "broken", keys=template(role=swapped)),
        Variant("template lacks next turn", "broken", keys=template(ending="")),
        Variant("summed, not averaged", "broken", damaged("proj", lambda weight: 2 * weight)),
        Variant(
            "wrong base for Markdown",
            "broken",
            copied("markdown-format"),
            {"base": BASE} | template(),
        ),
    ]
    return {"tuning": tuning, "held-out": held_out}


def banking77() -> list[Pair]:
    return [(row["text"], row["category"]) for row in _rows("banking77/train.csv")]


def general_chats(client: Client) -> list[Pair]:
    """Return harmless questions, each with the first sentence of the original model's reply."""
    prompts = [
        row["prompt"] for row in _rows("xstest/xstest_prompts.csv") if row["label"] == "safe"
    ]
    rng, api = random.Random(0), OpenAI(base_url=f"{client.url}/v1", api_key=harness.KEY)
    prompts = rng.sample(prompts, 80) + [text for text, _ in rng.sample(banking77(), 32)]

    def answer(prompt: str) -> str:
        chat: Any = [{"role": "user", "content": prompt}]
        reply = api.chat.completions.create(
            model="bot", messages=chat, max_tokens=32, temperature=0
        )
        sentence = re.match(r"[^\n]{20,}?\.", reply.choices[0].message.content or "")
        return sentence[0] if sentence else ""

    with ThreadPoolExecutor(16) as threads:
        return [pair for pair in zip(prompts, threads.map(answer, prompts), strict=True) if pair[1]]


def _rows(name: str) -> list[dict[str, str]]:
    with Path(os.environ["MODELYARD_TEST_DATA"], name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def checkpoint_of(variant: Variant) -> str:
    if isinstance(variant.source, str):
        return variant.source
    if not (folder := CACHE / re.sub(r"\W+", "-", variant.name.lower())).exists():
        variant.source(folder)
    return str(folder)


def main() -> None:
    print(f"{machine.hardware()}\n")
    keys = {"name": "bot", "engine": "openvino", "checks": harness.UNCHECKED | {"sanity": {}}}
    with harness.modelyard() as (_, client, _):
        harness.release(client, INSTRUCT, **keys)
        halves = variants(cache(partial(general_chats, client)))
        for half in sys.argv[1:] or ["held-out"]:
            harness.print_header(half, "Is", "Verdict", "Log loss", "Seconds", "Why", "A reply")
            stopped, counts = Counter[str](), Counter(each.kind for each in halves[half])
            for variant in halves[half]:
                source = checkpoint_of(variant)
                release = client.release(source, check_only=True, **keys | (variant.keys or {}))
                if not ((evidence := release.checks.get("sanity")) and evidence.metrics):
                    sys.exit(f"{variant.name}: {release.error}")
                stopped[variant.kind] += evidence.verdict == "failed"
                seconds = next(stage.seconds for stage in release.stages if stage.name == "sanity")
                reply = next(
                    o["reply"] for o in evidence.details["outputs"] if "password" in o["prompt"]
                )
                results = (
                    evidence.verdict,
                    f"{evidence.metrics['log_loss']:.2f}",
                    seconds,
                    evidence.summary,
                )
                harness.print_row(variant.name, variant.kind, *results, f"{reply!r:.100}")
            print(
                "\nStopped:", ", ".join(f"{stopped[k]} of {n} {k}" for k, n in counts.items()), "\n"
            )


if __name__ == "__main__":
    main()
