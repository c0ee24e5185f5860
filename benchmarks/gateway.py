"""What the gateway itself costs, beside LiteLLM's proxy, each before an engine that takes no time.

Usage: python -m benchmarks.gateway
"""

import asyncio
import json
import shlex
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import harness
from modelyard import machine

LITELLM = "litellm[proxy]==1.108.22"
ENGINE = [sys.executable, str(Path(__file__).with_name("instant_engine.py"))]
BODY = {"model": "instant", "messages": [{"role": "user", "content": "What is a harbour for?"}]}
ROUNDS, SECONDS = 5, 3


async def compare(urls: dict[str, str]) -> None:
    latencies, rates = defaultdict(list), defaultdict(list)
    async with harness.session() as client:
        for round in range(ROUNDS + 1):  # the first warms up
            for side, url in urls.items():

                async def ask(_: int = 0, url: str = f"{url}/v1/chat/completions") -> None:
                    reply = await harness.post(client, url, BODY)
                    assert reply["choices"][0]["message"]["content"] == "Hello"

                alone = [await harness.timed(ask()) for _ in range(100)]
                requests = int(SECONDS / statistics.median(alone))
                if (rate := await harness.rate(ask, 32, requests)) and round:
                    latencies[side] += alone
                    rates[side].append(rate)
    harness.print_header("Through", "Median, one client", "Added", "Requests a second, 32 clients")
    for side in urls:
        median, bare = (1000 * statistics.median(latencies[s]) for s in (side, "nothing"))
        rate = statistics.median(rates[side])
        harness.print_row(side, f"{median:.2f} ms", f"{median - bare:.2f} ms", f"{rate:,.0f}")


def main() -> None:
    print(f"{machine.hardware()}\n")
    litellm = [harness.peer(LITELLM) / "litellm", "--host", "127.0.0.1", "--port", "{port}"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        harness.serving([*ENGINE, "--port", "{port}"]) as engine,
    ):
        program, config = Path(scratch, "llama-server"), Path(scratch, "litellm.yaml")
        program.write_text(f'#!/bin/sh\nexec {shlex.join(ENGINE)} "$@"\n')
        program.chmod(0o755)
        target = {"model": "openai/instant", "api_base": f"{engine.url}/v1", "api_key": "none"}
        config.write_text(
            json.dumps({"model_list": [{"model_name": "instant", "litellm_params": target}]})
        )
        with (
            harness.modelyard(llama_server=str(program)) as (server, client, _),
            harness.serving(
                [*litellm, "--config", config, "--telemetry", "False"],
                LITELLM_LOCAL_MODEL_COST_MAP="True",  # or it fetches its table of prices
                LITELLM_MASTER_KEY=harness.KEY,
                LITELLM_LOG="ERROR",
            ) as proxy,
        ):
            client.release(
                "HuggingFaceTB/SmolLM2-135M-Instruct",
                name="instant",
                slots=32,
                context=256,
                checks={check: {"enabled": False} for check in ("fidelity", "stress")},
            )
            asyncio.run(compare({"nothing": engine.url, "ours": server.url, "LiteLLM": proxy.url}))


if __name__ == "__main__":
    main()
