"""The engine contract, on the built-in llama.cpp, llama-server, each other engine and the fake."""

import re
from contextlib import aclosing
from dataclasses import replace

import httpx2
import psutil
import pytest
import pytest_asyncio

from modelyard.core.settings import Settings
from modelyard.engines.llamacpp import align_logprobs
from modelyard.engines.registry import ENGINES as ENGINE_CLASSES
from modelyard.schemas.generation import (
    Delta,
    Options,
    OutputGrammar,
    Sampling,
    Token,
    collect_replies,
)
from modelyard.serving.prompter import Prompter
from modelyard.serving.structured_output import engine_grammar
from tests.support.fake_engine import FakeEngine
from tests.support.packaged import Packaged
from tests.support.servers import engines_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = [1, 300, 301]


ENGINES = ["built-in", "llama-server", "openvino", "transformers", "fake"]
EVERY_ENGINE = [*ENGINES, pytest.param("vllm", marks=pytest.mark.vllm)]


@pytest.fixture(scope="module", params=EVERY_ENGINE)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def packaged(engine, tiny, tmp_path_factory):
    if engine == "vllm":
        return Packaged(tiny("wide"), tmp_path_factory.mktemp("vllm"), engine=engine, quant="bf16")
    if engine == "transformers":
        return Packaged(tiny(), tmp_path_factory.mktemp(engine), engine=engine, quant="f32")
    return Packaged(tiny(), tmp_path_factory.mktemp("engines"))


def kind_of(engine):
    return engine if engine in ("openvino", "transformers", "vllm") else "llamacpp"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def replica(request, engine, packaged, tmp_path_factory):
    settings = {}
    if engine == "llama-server":
        settings["llama_server"] = str(request.getfixturevalue("llama_cpp") / "llama-server")
    if engine == "fake":
        settings["llama_server"] = FakeEngine(tmp_path_factory.mktemp("engine") / "fake").program
    if engine == "vllm":
        settings["vllm"] = request.getfixturevalue("vllm")
    kind = kind_of(engine)
    async with (
        packaged.served(packaged.launch(None, kind, Settings(**settings)), **settings) as endpoint,
        endpoint.pool().replica() as replica,
    ):
        yield replica


async def replies(replica, n=1, options=None, **sampling):
    options = Options(
        Sampling(**{"max_tokens": 12} | sampling), n, ignore_eos=True, **options or {}
    )
    joined = [Delta(index) for index in range(n)]
    async for delta in replica.generate(PROMPT, options):
        joined[delta.index].extend(delta)
    return joined


async def test_each_reply_has_the_requested_number_of_tokens(replica):
    several = await replies(replica, n=3, seed=1)

    assert [(reply.count, reply.finish) for reply in several] == [(12, "length")] * 3
    assert len({reply.text for reply in several}) == 3


async def scores(replica, ids, first, top=0):
    return [token async for part in replica.score(ids, first, top) for token in part]


async def test_given_tokens_get_the_logprobs_that_they_were_sampled_with(replica):
    (reply,) = await replies(replica, options={"logprobs": 2, "every_token": True}, seed=3)
    ids = PROMPT + [token.id for token in reply.tokens]

    scored = await scores(replica, ids, len(PROMPT), top=2)

    assert [token.id for token in scored] == ids[len(PROMPT) :]
    assert {len(token.alternatives) for token in scored} == {2}
    for token, sampled in zip(scored, reply.tokens, strict=True):
        assert token.logprob == pytest.approx(sampled.logprob or token.logprob, abs=0.05)


async def test_scores_are_the_same_when_the_prefix_is_cached(replica):
    ids = [1, *range(300, 400)]

    cold, warm, tail = [await scores(replica, ids, first) for first in (1, 1, 70)]

    expected = [token.logprob for token in cold]
    assert len(expected) == len(ids) - 1
    assert [token.logprob for token in warm] == pytest.approx(expected, abs=0.05)
    assert [token.logprob for token in tail] == pytest.approx(expected[69:], abs=0.05)


async def test_end_tokens_and_parts_of_characters_are_scored_too(replica, packaged):
    prompter = Prompter.of_artifact(packaged.folder)
    ids = [*PROMPT, *prompter.tokenize("你🙂"), *prompter.end_tokens, 300]

    scored = await scores(replica, ids, len(PROMPT))

    assert [token.id for token in scored] == ids[len(PROMPT) :]
    assert all(token.logprob < 0 for token in scored)


async def test_only_seeded_sampling_is_reproducible(replica):
    texts = [(await replies(replica, seed=seed))[0].text for seed in (5, 5, 6, None, None)]

    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


async def test_temperature_zero_is_greedy(replica):
    (alone,) = await replies(replica, temperature=0, seed=1)

    several = await replies(replica, n=2, temperature=0, seed=2)

    assert several == [alone, replace(alone, index=1)]


async def test_a_logit_bias_forces_a_token(replica):
    (reply,) = await replies(replica, options={"logit_bias": {400: 100}})

    assert [token.id for token in reply.tokens] == [400] * 12


async def test_logprobs_include_the_requested_top_tokens(replica):
    (reply,) = await replies(replica, seed=1, options={"logprobs": 2})

    assert reply.tokens
    assert all(token.logprob <= 0 and len(token.alternatives) == 2 for token in reply.tokens)


async def test_every_token_is_listed_on_request_even_if_it_ends_mid_character(replica):
    (reply,) = await replies(
        replica, max_tokens=150, seed=1, options={"logprobs": 0, "every_token": True}
    )

    assert len(reply.tokens) == 150
    assert sum(token.logprob is not None for token in reply.tokens) > 75


async def test_several_replies_stream_token_by_token(replica):
    options = Options(Sampling(max_tokens=12), n=2, logit_bias={400: 100})

    assert max([len(delta.tokens) async for delta in replica.generate(PROMPT, options)]) == 1


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 2}]
)
async def test_a_penalty_reduces_repetition(penalty, replica):
    async def distinct(**sampling):
        options = {"every_token": True}
        (reply,) = await replies(replica, 1, options, max_tokens=120, temperature=0, **sampling)
        return len({token.id for token in reply.tokens})

    assert await distinct(**penalty) > await distinct()


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
async def test_the_narrowest_filter_is_greedy(narrowest, replica):
    assert await replies(replica, **narrowest) == await replies(replica, temperature=0)


CONSTRAINTS = [
    ("choice", ("yes", "yes, sir", 'né "你"'), 'yes|yes, sir|né "你"'),
    ("regex", r"^\d{3}-[a-f]{2,4} (cat|dog)s?$", r"\d{3}-[a-f]{2,4} (cat|dog)s?"),
    ("grammar", 'root ::= word "s"\nword ::= [a-z]{1,5}', "[a-z]{1,5}s"),
    ("grammar", 'root ::= "(" root ")" | "x" | "y" | "z"', r"\(*[xyz]\)*"),
]


async def constrained_replies(replica, engine, kind, source):
    grammar = await engine_grammar(
        OutputGrammar(kind, source), ENGINE_CLASSES[engine].grammar_syntax
    )
    options = Options(Sampling(max_tokens=150, seed=1), n=3, grammar=grammar)
    return await collect_replies(replica.generate(PROMPT, options))


@pytest.mark.parametrize("engine", [each for each in EVERY_ENGINE if each != "fake"], indirect=True)
@pytest.mark.parametrize(("kind", "source", "pattern"), CONSTRAINTS)
async def test_every_reply_obeys_its_choice_regex_or_grammar(
    kind, source, pattern, engine, replica
):
    for reply in await constrained_replies(replica, kind_of(engine), kind, source):
        assert re.fullmatch(pattern, reply.text)
        assert reply.finish == "stop"


@pytest.mark.parametrize("kind", ["llamacpp", "openvino"])
async def test_constraints_hold_with_a_sentencepiece_vocabulary(kind, tiny, tmp_path):
    mistral = Packaged(tiny("mistral"), tmp_path)
    async with (
        mistral.served(mistral.launch(None, kind)) as served,
        served.pool().replica() as replica,
    ):
        for *constraint, pattern in CONSTRAINTS:
            for reply in await constrained_replies(replica, kind, *constraint):
                assert re.fullmatch(pattern, reply.text)


async def test_closing_streams_leaves_the_engine_serving(replica):
    for _ in range(10):
        async with aclosing(replica.generate(PROMPT, Options(Sampling(max_tokens=200)))) as deltas:
            await anext(deltas)

    assert (await replies(replica))[0].count == 12


async def test_a_replica_listens_on_loopback_behind_a_key(engine, replica, packaged):
    (process,) = engines_of(packaged.folder)
    sockets = [c for each in (process, *process.children(True)) for c in each.net_connections()]
    listeners = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    port = process.cmdline()[process.cmdline().index("--port") + 1]

    assert {listener.ip for listener in listeners} == {"127.0.0.1"}
    path = {"openvino": "generate", "transformers": "generate", "vllm": "v1/completions"}.get(
        engine, "completion"
    )
    url = f"http://127.0.0.1:{port}"
    assert httpx2.post(f"{url}/{path}", json={"prompt": PROMPT}).status_code == 401
    if engine == "vllm":  # vLLM's own API key does not protect this route.
        assert httpx2.post(f"{url}/invocations", json={"prompt": PROMPT}).status_code == 404


async def test_a_logprob_is_attached_only_where_its_position_is_unambiguous():
    scored = [Token(1, -1.0), Token(7, -2.0), Token(3, -3.0)]

    assert [token.logprob for token in align_logprobs([1, 9, 7, 3], scored)] == [-1, None, -2, -3]
    assert [token.logprob for token in align_logprobs([1, 7, 7, 3], scored)] == [-1, None, None, -3]
