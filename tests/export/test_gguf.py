"""A real llama-server runs an exported GGUF file as the gateway ran the release."""

import gguf
import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.packaged import Packaged
from tests.support.servers import HELLO, UNCHECKED

TURN = 3  # <|turn|>, which llama.cpp does not take for an end token by its name
SYSTEM = {"role": "system", "content": "Be brief."}
DIALOGUE = [*HELLO, {"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Why 42?"}]
CHATS = HELLO, DIALOGUE, [SYSTEM, *DIALOGUE]
AWKWARD = 'Say "{{ 1 + 1 }}" %} """\nPARAMETER seed 1\n\\n \'é\'\u00a0😀\r\n```'
# It has no BOS token, and llama-server sets `enable_thinking` and `date_string` by itself.
OVERRIDE = (
    "  {% if date_string is defined %}{{ date_string }}{% endif %}{{ unk_token }}"
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{{ tools | tojson }} {{ style.tone }} {{ style.sizes[1] }}"
    "{% if enable_thinking %}Think.{% endif %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
STYLE = {"style": {"tone": 'dry "', "sizes": [-1, 0.5, 1e-7, None, True]}}


def export(yard, source, name, folder, **keys):
    release = yard.client.release(source, name=name, engine="llamacpp", checks=UNCHECKED, **keys)
    assert not release.error
    return yard.client.export(release.id, folder)


def assert_same_ids(yard, name, server, chats=CHATS, **request):
    for messages in chats:
        body = {"messages": messages, "max_tokens": 1, **request}
        rendered = yard.post("/v1/chat/completions/render", model=name, **body)
        prompt = server.post("/apply-template", json=body).json()["prompt"]
        ids = server.post("/tokenize", json={"content": prompt, "add_special": True}).json()
        assert ids["tokens"] == rendered["token_ids"], (prompt, rendered["prompt"])
        reply = server.post("/v1/chat/completions", json=body | {"logit_bias": {"2": 100}}).json()
        assert reply["usage"]["prompt_tokens"] == len(rendered["token_ids"])


def tensors(file):
    return {t.name: np.asarray(t.data).tobytes() for t in gguf.GGUFReader(file).tensors}


def test_the_system_prompt_and_sampling_defaults_take_effect_with_one_bos_token(
    yard, tiny, name, tmp_path, llama_server
):
    sampling = {"temperature": 0.5, "top_k": 7, "presence_penalty": 0.25, "seed": 5}
    generation = sampling | {"system_prompt": AWKWARD, "stop": ["a,b", "\\n ```\n"]}

    export(yard, tiny(), name, tmp_path, generation=generation)

    with llama_server(tmp_path) as server:
        assert_same_ids(yard, name, server)
        body = {"prompt": "Hi", "n_predict": 1, "logit_bias": {"2": 100}}
        used = server.post("/completion", json=body).json()["generation_settings"]
    expected = sampling | {"top_p": 1, "min_p": 0, "repeat_penalty": 1}
    assert {key: used[key] for key in expected} == expected
    assert used["stop"] == generation["stop"]
    assert used["samplers"] == ["penalties", "top_k", "temperature", "top_p", "min_p"]
    (stored,) = (yard.home / "artifacts/sha256").glob(
        f"{yard.client.show(name).artifact.digest.removeprefix('sha256:')}/model.gguf"
    )
    assert tensors(tmp_path / "model.gguf") == tensors(stored)


@pytest.mark.parametrize("thinking", [{}, {"enable_thinking": False}], ids=["unset", "off"])
def test_an_overridden_template_has_its_variables_and_gets_no_bos_token(
    yard, tiny, name, tmp_path, llama_server, thinking
):
    generation = {"chat_template": OVERRIDE, "chat_template_kwargs": STYLE | thinking}

    exported = export(yard, tiny(), name, tmp_path, generation=generation)

    with llama_server(tmp_path) as server:
        assert_same_ids(yard, name, server)
        other = {"style": {"tone": "warm", "sizes": [1, 2]}}
        assert_same_ids(yard, name, server, [HELLO], chat_template_kwargs=other)
    assert any("enable_thinking is fixed" in warning for warning in exported.warnings)
    assert any("writes no <s>" in warning for warning in exported.warnings)


def test_a_persona_becomes_a_chat_template(yard, tiny, name, tmp_path, llama_server):
    persona = {"bot_name": 'Bo "{{ x }}"', "user_name": "Al"}

    export(yard, tiny(), name, tmp_path, generation={"persona": persona, "system_prompt": "Kind."})

    with llama_server(tmp_path) as server:
        assert_same_ids(yard, name, server, [*CHATS, [SYSTEM, SYSTEM, SYSTEM, *HELLO]])
    assert 'PARAMETER stop """\nAl:"""\n' in (tmp_path / "Modelfile").read_text()


def test_a_prebuilt_file_gets_the_template_and_end_tokens_of_its_original(
    yard, name, tmp_path, llama_server
):
    original = checkpoints.write("mistral", tmp_path / "original")  # It uses SentencePiece.
    file = Packaged(original, tmp_path).file
    checkpoints.edit_json(original / "generation_config.json", eos_token_id=[checkpoints.EOS, TURN])
    (original / "chat_template.jinja").write_text(checkpoints.TEMPLATE.replace("\n", ": "))

    exported = export(yard, file, name, tmp_path / "out", original=str(original))

    with llama_server(tmp_path / "out") as server:
        assert_same_ids(yard, name, server)
        finishes = {
            id: server.post(
                "/v1/chat/completions",
                json={"messages": HELLO, "max_tokens": 3, "logit_bias": {str(id): 100}},
            ).json()["choices"][0]["finish_reason"]
            for id in (checkpoints.BOS, checkpoints.EOS, TURN)
        }
    assert finishes == {checkpoints.BOS: "length", checkpoints.EOS: "stop", TURN: "stop"}
    assert any("no SentencePiece space" in warning for warning in exported.warnings)
