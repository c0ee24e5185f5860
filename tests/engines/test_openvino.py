"""The OpenVINO engine's hard cases: RoPE, quantization, a full KV cache and bad requests."""

import asyncio
import os
import re
import subprocess
import sys

import numpy as np
import psutil
import pytest
from gguf import GGMLQuantizationType, dequantize

from modelyard import ModelyardError
from modelyard.core import machine
from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.engines.openvino import support
from modelyard.engines.openvino.scratch import ScratchFile
from modelyard.packaging import to_gguf
from modelyard.schemas.generation import Delta, Options, Sampling
from tests.support import checkpoints
from tests.support.packaged import Packaged
from tests.support.servers import engines_of, eventually

SUPPORTED_MODELS = [
    *("llama-tied-biased", "llama-llama3", "llama-linear", "llama-yarn", "qwen3"),
    *("smollm3", "granite", "olmo3", "ministral3"),
    *(pytest.param(n, marks=pytest.mark.soak) for n in ("granite4", "ministral")),
    *(
        pytest.param(n, marks=pytest.mark.slow)
        for n in ("llama", "mistral", "mistral-nemo", "qwen2")
    ),
]


@pytest.fixture(scope="module")
def packaged(tiny, tmp_path_factory):
    return Packaged(tiny(), tmp_path_factory.mktemp("openvino"))


@pytest.mark.parametrize("name", SUPPORTED_MODELS)
async def test_logits_match_transformers_with_any_rope_scaling(name, tiny, tmp_path):
    packaged = Packaged(tiny(name), tmp_path)

    evidence = await packaged.verified(launch=packaged.launch(engine="openvino"))

    assert evidence.verdict == "passed", evidence


HAS_BFLOAT16 = "avx512_bf16" in machine.cpu_flags()


@pytest.mark.parametrize("tuning", [t for t in support.TUNINGS if t != "bfloat16" or HAS_BFLOAT16])
async def test_every_tuning_passes_on_8_bit_weights(tuning, tiny, tmp_path):
    packaged = Packaged(tiny(), tmp_path, quant="q8_0")

    evidence = await packaged.verified(0.05, packaged.launch(engine="openvino", tuning=tuning))

    assert evidence.verdict == "passed", evidence


@pytest.mark.parametrize("quant", ["q8_0", "q5_0", "q4_0", "f16", "bf16"])
def test_weights_are_loaded_losslessly(quant, tiny, tmp_path):
    import openvino as ov

    from modelyard.engines.openvino.weights import ALL_ROWS, GgufWeights

    weights = GgufWeights(Packaged(tiny(), tmp_path, quant=quant).file)
    name = "blk.1.ffn_down.weight"
    (info,) = (info for info in weights.header.tensors if info.name == name)

    graph = ov.Model([weights.matrix({name: ALL_ROWS})], [])
    (loaded,) = ov.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})().values()

    assert info.type.name.lower() == quant
    np.testing.assert_array_equal(loaded, dequantize(weights._raw_bytes(name), info.type))
    table = dequantize(weights._embeddings, weights.type_of("token_embd.weight"))
    np.testing.assert_array_equal(weights.embed([5, 0, 5]), table[[5, 0, 5]])


@pytest.mark.parametrize("quant", ["q8_0", "q5_0", "q4_0"])
def test_the_memory_plan_counts_the_weights_as_they_are_loaded(quant, tiny, tmp_path):
    from modelyard.engines.openvino.weights import ALL_ROWS, GgufWeights

    weights = GgufWeights(Packaged(tiny(), tmp_path, quant=quant).file)
    (info,) = (info for info in weights.header.tensors if info.name == "blk.0.ffn_up.weight")
    weights.matrix({info.name: ALL_ROWS})

    added = support.added_bytes(weights.header._replace(tensors=[info]))
    assert weights._raw_bytes(info.name).nbytes + added == weights.scratch._size


def test_fused_projections_may_have_different_types(tiny, tmp_path, monkeypatch):
    from modelyard.engines.openvino.reader import Reader

    def logits(source):
        return Reader(Packaged(source, tmp_path).file, 64, 1).next_logits([1, 300, 301]).copy()

    def mixed(name, *_):  # The checkpoint is in bfloat16, so neither type loses anything.
        return GGMLQuantizationType["BF16" if re.search("(attn_k|ffn_up).w", name) else "F32"]

    expected = logits(source := tiny("llama-tied-biased"))
    monkeypatch.setattr(to_gguf, "choose_type", mixed)

    np.testing.assert_allclose(logits(source), expected, atol=0.01)


def test_no_step_width_makes_openvino_repack_the_weights_again(tmp_path):
    from modelyard.engines.openvino.reader import Reader

    source = checkpoints.write("llama", tmp_path / "large", config={"intermediate_size": 2**14})
    packaged = Packaged(source, tmp_path, quant="q8_0")
    reader = Reader(packaged.file, 256, 1)
    address = np.frombuffer(reader._runner._weights.scratch._map, np.uint8).ctypes.data

    for width in (4, 16, 200):
        reader.next_logits([width] * width)

    maps = psutil.Process().memory_maps(grouped=False)
    (originals,) = (each for each in maps if each.addr.startswith(f"{address:x}-"))
    assert originals.rss < packaged.file.stat().st_size / 4


def test_the_original_weights_are_paged_out_but_stay_readable():
    data, scratch, process = np.arange(2**23), ScratchFile(2**26), psutil.Process()
    stored = scratch.store(data).view(data.dtype)
    assert stored.sum() == data.sum()
    before = process.memory_info().rss

    scratch.page_out()

    assert before - process.memory_info().rss > 0.9 * data.nbytes
    assert stored.sum() == data.sum()


@pytest.mark.parametrize(
    ("name", "quant", "reason"),
    [
        ("gemma2", "q8_0", "does not run gemma2 models"),
        ("qwen3-moe", "q8_0", "does not run qwen3moe models"),
        ("llama", "q5_1", "does not run q5_1 weights"),
        ("wide", "q4_k_m", "does not run q"),
    ],
)
def test_an_unsupported_model_is_rejected_with_the_reason(
    name, quant, reason, tiny, tmp_path, llama_cpp
):
    packaged = Packaged(tiny(name), tmp_path, quant=quant, quantizer=llama_cpp / "llama-quantize")

    with pytest.raises(ModelyardError, match=reason):
        packaged.launch(engine="openvino")


@pytest.mark.parametrize(
    ("known", "unknown"),
    [(b"llama.rope.freq_base", b"llama.rope.freq_bass"), (b"0.ffn_up.w", b"0.ffn_xy.w")],
)
def test_an_unknown_metadata_key_or_tensor_is_rejected(known, unknown, packaged, tmp_path):
    (tmp_path / "odd.gguf").write_bytes(packaged.file.read_bytes().replace(known, unknown))

    with pytest.raises(ModelyardError, match=r"does not support the (metadata key|tensor)"):
        support.require_runnable(tmp_path / "odd.gguf")


def test_a_granite_model_with_no_rope_is_rejected(tmp_path):
    config = {"position_embedding_type": "nope"}
    packaged = Packaged(checkpoints.write("granite4", tmp_path / "nope", config=config), tmp_path)

    with pytest.raises(ModelyardError, match="no RoPE"):
        packaged.launch(engine="openvino")


def test_the_context_is_limited_to_the_sliding_window(tiny, tmp_path):
    assert Packaged(tiny("mistral"), tmp_path).launch(engine="openvino").context == 160


async def greedy(replica, prompt, tokens, n=1, **options):
    replies = [Delta(index) for index in range(n)]
    request = Options(Sampling(max_tokens=tokens, temperature=0), n, ignore_eos=True, **options)
    async for delta in replica.generate(prompt, request):
        replies[delta.index].extend(delta)
    return replies


def token_logprobs(reply):
    return [token.logprob for token in reply.tokens]


async def test_preemption_and_prefix_caching_do_not_change_the_output(packaged):
    prompts = [[1, *range(300, 370), *range(400, 400 + 9 * n)] for n in range(6)]
    one_context = packaged.launch(engine="openvino", cache_tokens=256)
    async with packaged.served(one_context) as endpoint, endpoint.pool().replica() as replica:
        alone = [(await greedy(replica, prompt, 24, logprobs=0))[0] for prompt in prompts]
        together = await asyncio.gather(*(greedy(replica, p, 100, 2, logprobs=0) for p in prompts))

    for expected, replies in zip(alone, together, strict=True):
        for reply in replies:
            assert (reply.count, reply.finish) == (100, "length")
            assert token_logprobs(reply)[:24] == pytest.approx(token_logprobs(expected), abs=0.03)


async def test_a_bad_request_fails_alone_and_the_replica_stays_healthy(packaged):
    launch = packaged.launch(engine="openvino")
    async with packaged.served(launch) as endpoint, endpoint.pool().replica() as replica:
        good = asyncio.gather(*(greedy(replica, [1, 300 + n], 250) for n in range(16)))
        for prompt, options, message in [
            ([1] * 250, {}, "262 tokens.* 256"),
            ([1, 640], {}, "outside the vocabulary"),
            ([1], {"logit_bias": {9999: 1}}, "outside the vocabulary"),
            ([1], {"schema": {"type": "nothing"}}, "cannot enforce"),
        ]:
            with pytest.raises(ModelyardError, match=message) as raised:
                await greedy(replica, prompt, 12, **options)
            assert raised.value.http_status == 400
            assert await replica.is_up()

        assert [reply.count for (reply,) in await good] == [250] * 16


async def test_closing_the_stream_aborts_generation(tmp_path):
    long = {"max_position_embeddings": 2**17}
    source = checkpoints.write("llama", tmp_path / "long", config=long)
    packaged = Packaged(source, tmp_path, context=2**17, slots=1)
    launch = packaged.launch(engine="openvino")
    async with packaged.served(launch) as endpoint, endpoint.pool().replica() as replica:
        deltas = replica.generate([1], Options(Sampling(max_tokens=2**17 - 1), ignore_eos=True))
        await anext(deltas)
        await deltas.aclose()
        (process,) = engines_of(packaged.file)

        assert await asyncio.to_thread(eventually, lambda: process.cpu_percent(0.5) < 3, 20)


def test_no_telemetry_is_sent_even_when_the_replica_is_started_by_hand(packaged, tmp_path):
    """An audit hook reports each attempt, and blocks it before anything is sent."""
    program = """
import runpy, sys
def watch(event, arguments):
    if event in ("urllib.Request", "socket.connect", "os.fork", "subprocess.Popen"):
        print("attempt:", event, flush=True)
        raise OSError("refused")
sys.addaudithook(watch)
runpy.run_module("modelyard.engines.openvino", run_name="__main__")
"""
    flags = f"--model {packaged.file} --port 0 --context 256 --cache-tokens 256 --threads 1"
    env = {k: v for k, v in os.environ.items() if k not in (*NO_TELEMETRY, "CI")}
    env |= {"HOME": str(tmp_path), "REPLICA_KEY": "key"}
    argv = [sys.executable, "-c", program, *flags.split()]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as process:
        eventually(psutil.Process(process.pid).net_connections)
        process.kill()

        assert "attempt" not in process.stdout.read()
    assert not list(tmp_path.iterdir())  # OpenVINO would store its client id here.
