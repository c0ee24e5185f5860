"""What a caller gets from a release that is someone else's server."""

import json

import openai
import pytest

from tests.support.mock_server import mock_server, plain_chat
from tests.support.servers import HELLO, UNCHECKED


def test_a_strict_endpoint_is_not_sent_the_releases_own_filters(scripted, name):
    with mock_server(plain_chat) as (url, _):
        spec = {"name": name, "outside": {"model": "m"}, "checks": UNCHECKED}
        id = scripted.client.release(f"{url}/v1", generation={"top_k": 40}, **spec).id

        assert scripted.ask(id).choices[0].message.content
        with pytest.raises(openai.BadRequestError, match="top_k"):
            scripted.ask(id, extra_body={"top_k": 5})


def test_a_reply_that_the_endpoints_filter_cut_off_says_so_in_every_dialect(scripted, name):
    def answer(request):
        status, body = plain_chat(request)
        if status == 200 and request.body["messages"] == HELLO:
            body["choices"][0]["finish_reason"] = "content_filter"
        return status, body

    with mock_server(answer) as (url, _):
        id = scripted.client.release(
            f"{url}/v1", name=name, outside={"model": "m"}, checks=UNCHECKED
        ).id
        chat = scripted.openai.chat.completions.create(model=id, messages=HELLO)
        response = scripted.openai.responses.create(model=id, input=HELLO)
        message = scripted.anthropic.messages.create(model=id, messages=HELLO, max_tokens=9)

    assert chat.choices[0].finish_reason == "content_filter"
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "content_filter")
    assert message.stop_reason == "refusal"


def test_one_callers_rejected_value_changes_nothing_for_others(scripted, name):
    def answer(request):
        if request.body.get("top_k", 0) > 100:
            return 400, {"error": {"message": "top_k is too large"}}
        request.body = {"model": "m", "messages": request.body.get("messages")}
        return plain_chat(request)

    with mock_server(answer) as (url, sent):
        spec = {"name": name, "outside": {"model": "m"}, "checks": UNCHECKED}
        id = scripted.client.release(f"{url}/v1", **spec).id
        with pytest.raises(openai.BadRequestError, match="top_k is too large"):
            scripted.ask(id, extra_body={"top_k": 500})
        scripted.ask(id, seed=1, extra_body={"top_k": 5, "min_p": 0.1})

    assert json.loads(sent[-1].raw).items() >= {"top_k": 5, "min_p": 0.1, "seed": 1}.items()
