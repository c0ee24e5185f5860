"""An external endpoint gets each field in a form that it honours, or the caller gets a 400."""

import json

import aiohttp
import pytest

from modelyard import ModelyardError
from modelyard.schemas.generation import collect_replies
from modelyard.schemas.spec import Generation
from modelyard.serving.external import ExternalEndpoint
from modelyard.serving.protocol.openai import ChatRequest, CompletionRequest
from tests.support.mock_server import mock_server, plain_chat
from tests.support.servers import HELLO


def reply(text, **choice):
    message = {"content": text}
    return 200, {"choices": [{"message": message, "finish_reason": "stop"} | choice]}


def enforcing(field):
    """Return a server that reads a choice in one field, and ignores any other field."""

    def answer(request):
        match request.body.get(field):
            case {"choice": [first, *_]} | [first, *_]:
                return reply(first)
            case str(gbnf):
                return reply(gbnf.split('"')[1])
        return reply("Free text.")

    return answer


@pytest.fixture
def ask(scripted_chat):
    """Return the reply to the last of some equal requests, and the bodies that the server got."""

    async def ask(answer, times=1, **fields):
        kind = CompletionRequest if "prompt" in fields else ChatRequest
        body = json.dumps(
            {"model": "m"} | ({} if "prompt" in fields else {"messages": HELLO}) | fields
        )
        with mock_server(answer) as (url, sent):
            async with aiohttp.ClientSession() as session:
                endpoint = ExternalEndpoint(
                    scripted_chat.launch, Generation(), f"{url}/v1", "m", None, session
                )
                for _ in range(times):
                    prepared = await endpoint.prepare_request(kind.parse(body).to_neutral())
                    (result,) = await collect_replies(endpoint.execute(prepared))
        return result, [request.body for request in sent]

    return ask


@pytest.mark.parametrize(
    ("field", "probes"), [("structured_outputs", 1), ("guided_choice", 2), ("grammar", 3)]
)
async def test_a_constraint_is_sent_in_the_field_that_the_server_enforces(field, probes, ask):
    result, bodies = await ask(enforcing(field), times=2, guided_choice=["yes"])

    assert result.text == "yes"
    assert len(bodies) == probes + 2


@pytest.mark.parametrize(
    ("answer", "fields", "param"),
    [
        (enforcing("nothing"), {"guided_regex": "a+"}, "guided_regex"),
        (plain_chat, {"guided_choice": ["a"]}, "guided_choice"),
        (enforcing("grammar"), {"guided_regex": "(?i)a"}, "guided_regex"),
        (enforcing("nothing"), {"response_format": {"type": "json_object"}}, "response_format"),
        (enforcing("nothing"), {"guided_json": {"type": "objet"}}, "guided_json"),
        (enforcing("nothing"), {"n": 2}, "n"),
        (enforcing("nothing"), {"prompt": "Hi", "logprobs": 1}, "logprobs"),
        (enforcing("nothing"), {"logprobs": True}, "logprobs"),
    ],
)
async def test_what_the_server_would_ignore_gets_a_400_that_names_it(answer, fields, param, ask):
    with pytest.raises(ModelyardError) as raised:
        await ask(answer, **fields)

    assert (raised.value.http_status, raised.value.param) == (400, param)


async def test_a_reply_that_matches_its_schema_is_returned(ask):
    result, _ = await ask(lambda _: reply("true"), guided_json={"type": "boolean"})

    assert result.text == "true"


@pytest.mark.parametrize("field", [{"seed": 3}, {"ignore_eos": True}])
async def test_a_callers_field_that_the_server_refuses_is_not_dropped(field, ask):
    with pytest.raises(ModelyardError, match=next(iter(field))):
        await ask(plain_chat, **field)


async def test_top_logprobs_are_asked_for_and_returned(ask):
    token = {"token": "a", "logprob": -1}
    logprobs = {"content": [token | {"top_logprobs": [token, {"token": "b", "logprob": -2}]}]}

    result, (body,) = await ask(
        lambda _: reply("a", logprobs=logprobs), logprobs=True, top_logprobs=2
    )

    assert body["top_logprobs"] == 2
    assert [each.piece for each in result.tokens[0].alternatives] == [b"a", b"b"]


async def test_a_prefill_is_passed_on(ask):
    _, (body,) = await ask(enforcing("nothing"), continue_final_message=True)

    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)
