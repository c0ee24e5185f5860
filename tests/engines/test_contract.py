"""What every engine must do: the built-in llama.cpp, a user's own, OpenVINO, and the fake."""

from contextlib import aclosing

import httpx2
import psutil
import pytest
import pytest_asyncio

from modelyard.domain.generation import Delta, Options, Sampling, Token
from modelyard.engines.llamacpp import aligned
from tests.support.fake_engine import FakeEngine
from tests.support.servers import engines_of
from tests.support.workshop import Packaged

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = [1, 300, 301]


@pytest.fixture(scope="module")
def packaged(tiny, tmp_path_factory):
    return Packaged(tiny(), tmp_path_factory.mktemp("engines"))


@pytest_asyncio.fixture(
    scope="module", loop_scope="module", params=["built-in", "llama-server", "openvino", "fake"]
)
async def replica(request, packaged, tmp_path_factory):
    program = None
    if request.param == "llama-server":
        program = str(request.getfixturevalue("llama_cpp") / "llama-server")
    if request.param == "fake":
        program = FakeEngine(tmp_path_factory.mktemp("engine") / "fake").program
    launch = packaged.launch(engine="openvino" if request.param == "openvino" else "llamacpp")
    async with (
        packaged.served(launch, llama_server=program) as endpoint,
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


async def test_each_reply_has_the_tokens_asked_for(replica):
    several = await replies(replica, n=3, seed=1)

    assert [(reply.count, reply.finish) for reply in several] == [(12, "length")] * 3
    assert len({reply.text for reply in several}) == 3


async def test_a_seed_repeats_a_reply_and_no_seed_does_not(replica):
    texts = [(await replies(replica, seed=seed))[0].text for seed in (5, 5, 6, None, None)]

    assert texts[0] == texts[1]
    assert len(set(texts)) == 4


async def test_temperature_zero_is_greedy(replica):
    assert await replies(replica, temperature=0, seed=1) == await replies(
        replica, temperature=0, seed=2
    )


async def test_a_bias_forces_a_token(replica):
    (reply,) = await replies(replica, options={"logit_bias": {400: 100}})

    assert [token.id for token in reply.tokens] == [400] * 12


async def test_log_probabilities_come_with_the_alternatives_asked_for(replica):
    (reply,) = await replies(replica, seed=1, options={"logprobs": 2})

    assert reply.tokens
    assert all(token.logprob <= 0 and len(token.alternatives) == 2 for token in reply.tokens)


async def test_every_token_is_listed_on_request_even_half_characters(replica):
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
async def test_a_penalty_lessens_repeats(penalty, replica):
    async def distinct(**sampling):
        options = {"every_token": True}
        (reply,) = await replies(replica, 1, options, max_tokens=120, temperature=0, **sampling)
        return len({token.id for token in reply.tokens})

    assert await distinct(**penalty) > await distinct()


@pytest.mark.parametrize("narrowest", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
async def test_the_narrowest_filter_is_greedy(narrowest, replica):
    assert await replies(replica, **narrowest) == await replies(replica, temperature=0)


async def test_closing_streams_leaves_the_engine_serving(replica):
    for _ in range(10):
        async with aclosing(replica.generate(PROMPT, Options(Sampling(max_tokens=200)))) as deltas:
            await anext(deltas)

    assert (await replies(replica))[0].count == 12


async def test_it_listens_on_loopback_behind_a_key(replica, packaged):
    (process,) = engines_of(packaged.file)
    (listener,) = (c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN)

    assert listener.ip == "127.0.0.1"
    path = "generate" if "modelyard.engines.openvino" in process.cmdline() else "completion"
    url = f"http://127.0.0.1:{listener.port}/{path}"
    assert httpx2.post(url, json={"prompt": PROMPT}).status_code == 401


async def test_a_score_is_kept_only_where_its_place_is_certain():
    scored = [Token(1, -1.0), Token(7, -2.0), Token(3, -3.0)]

    assert [token.logprob for token in aligned([1, 9, 7, 3], scored)] == [-1, None, -2, -3]
    assert [token.logprob for token in aligned([1, 7, 7, 3], scored)] == [-1, None, None, -3]
