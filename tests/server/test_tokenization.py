"""/tokenize and /detokenize, beside transformers' tokenizer."""

import pytest
from transformers import PreTrainedTokenizerFast

from tests.support.servers import HELLO, UNCHECKED

TEXT = "Grüße, 世界! Where is my order?"


@pytest.fixture(scope="module")
def model(yard, tiny):
    generation = {"truncate": True, "system_prompt": "Be brief."}
    return yard.client.release(tiny(), name="tokens", generation=generation, checks=UNCHECKED).id


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return PreTrainedTokenizerFast.from_pretrained(tiny())


@pytest.mark.parametrize("add", [None, True, False])
def test_a_prompt_gets_the_checkpoints_ids(add, yard, model, tokenizer):
    ids = tokenizer.encode(TEXT, add_special_tokens=add is not False)

    response = yard.post(
        "/tokenize", model=model, prompt=TEXT, add_special_tokens=add, return_token_strs=True
    )

    strings = tokenizer.convert_ids_to_tokens(ids)
    assert response == {
        "count": len(ids),
        "max_model_len": 256,
        "tokens": ids,
        "token_strs": strings,
    }


def test_detokenizing_gives_the_text_back_with_its_special_tokens(yard, model, tokenizer):
    ids = tokenizer.encode(text := TEXT + tokenizer.eos_token, add_special_tokens=False)

    assert yard.client.inference.detokenize(model, ids) == text


def test_messages_get_the_ids_that_a_chat_would(yard, model):
    rendered = yard.post("/v1/chat/completions/render", model=model, messages=HELLO)

    assert yard.client.inference.tokenize(model, HELLO) == rendered["token_ids"]


@pytest.mark.parametrize("prompt", [TEXT * 100, [{"role": "user", "content": TEXT * 100}]])
def test_input_past_the_context_is_not_truncated(prompt, yard, model):
    ids = yard.client.inference.tokenize(model, prompt)

    assert yard.client.inference.detokenize(model, ids).count(TEXT) == 100


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/tokenize", {}, "prompt or messages"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt or messages"),
        ("/tokenize", {"prompt": "a" * 1_000_001}, "prompt"),
        ("/tokenize", {"prompt": "a", "add_generation_prompt": True}, "add_generation_prompt"),
        ("/tokenize", {"messages": HELLO, "add_special_tokens": True}, "add_special_tokens"),
        ("/tokenize", {"messages": HELLO, "chat_template": "x"}, "chat_template"),
        ("/detokenize", {"tokens": [5, 999_999]}, "999999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_named(path, body, named, yard, model):
    response = yard.http.post(path, json={"model": model} | body)

    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


def test_the_response_names_its_release_and_unknown_fields(yard, model):
    headers = yard.http.post("/tokenize", json={"model": model, "prompt": "", "x": 1}).headers

    assert (headers["x-modelyard-release"], headers["x-modelyard-unknown-fields"]) == (model, "x")
