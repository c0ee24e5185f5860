import json
import shutil

import pytest
import transformers
from tokenizers import Regex, Tokenizer, pre_tokenizers

from modelyard import ModelyardError
from modelyard.checks.fidelity.tokenization import CHATS, TEXTS
from modelyard.schemas.generation import Options, Sampling
from modelyard.serving.prompter import Prompter
from tests.support import checkpoints
from tests.support.checkpoints import BOS, END_OF_TURN, EOS, TEMPLATE, edit_json
from tests.support.packaged import Packaged


def prompter_for(folder):
    return Prompter.of_artifact(Packaged(folder, folder.parent).folder)


async def test_an_unknown_pre_tokenizer_is_served_unchanged(checkpoint, tmp_path):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    threes = pre_tokenizers.Split(Regex(".{1,3}"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([threes, tokenizer.pre_tokenizer])
    tokenizer.save(str(checkpoint / "tokenizer.json"))

    evidence = await Packaged(checkpoint, tmp_path).verified()

    assert evidence.verdict == "passed", evidence
    assert any("GGUF file's own tokenizer tokenizes" in note for note in evidence.notes)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_chat_has_one_bos_and_the_ids_that_transformers_gives(name, tiny):
    reference, prompter = (
        transformers.PreTrainedTokenizerFast.from_pretrained(tiny(name)),
        prompter_for(tiny(name)),
    )

    for chat in CHATS:
        assert prompter.encode(chat) == reference.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=False
        )
        assert prompter.encode(chat).count(BOS) == 1
    assert prompter.encode("plain text")[0] == BOS


@pytest.mark.parametrize("name", ["llama", "mistral"])
async def test_the_tokenizer_embedded_in_the_gguf_file_matches(name, tiny, tmp_path):
    async with (
        Packaged(tiny(name), tmp_path).served() as endpoint,
        endpoint.pool().replica() as replica,
    ):
        for text in TEXTS:
            assert await replica.tokenize(text) == endpoint.prompter.tokenize(text)


async def test_a_sentencepiece_model_alone_is_enough(checkpoint, tmp_path):
    checkpoints.write_sentencepiece_model(checkpoint)

    assert (await Packaged(checkpoint, tmp_path).verified()).verdict == "passed"


@pytest.mark.parametrize(
    "template",
    [TEMPLATE, [{"name": "rag", "template": "x"}, {"name": "default", "template": TEMPLATE}]],
)
def test_the_template_may_be_in_the_tokenizers_config(template, checkpoint, tiny):
    (checkpoint / "chat_template.jinja").unlink()
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)

    assert "chat_template" not in json.loads((tiny() / "tokenizer_config.json").read_text())
    assert prompter_for(checkpoint).encode(CHATS[0]) == prompter_for(tiny()).encode(CHATS[0])


async def test_with_no_template_the_task_is_completion(checkpoint, tmp_path):
    (checkpoint / "chat_template.jinja").unlink()
    packaged = Packaged(checkpoint, tmp_path)

    assert packaged.manifest.task == "completion"
    assert (await packaged.verified()).verdict == "passed"
    with pytest.raises(ModelyardError, match=r"no chat template.*/v1/completions") as refusal:
        Prompter.of_artifact(packaged.folder).encode(CHATS[0])
    assert refusal.value.http_status == 400


async def test_generation_stops_on_each_end_token_whichever_file_names_it(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", eos_token_id=[400, 401])
    edit_json(checkpoint / "generation_config.json", eos_token_id=[END_OF_TURN, 402, 403])

    async with Packaged(checkpoint, tmp_path).served() as endpoint:

        async def force_token(id):
            options = Options(Sampling(max_tokens=3), logit_bias={id: 100})
            (reply,) = (await endpoint.complete("Hello", options)).replies
            return reply.finish, reply.count, bool(reply.text)

        for id in (EOS, END_OF_TURN, 400, 401, 402, 403):
            assert await force_token(id) == ("stop", 1, False)
        assert await force_token(404) == ("length", 3, True)


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("chat_template.jinja", "{{ bos_token }}", "{{ bos_token * 2 }}", "A chat has the ids"),
        ("generation_config.json", "400", "401", "does not stop on the end token 400"),
    ],
)
async def test_tokens_that_differ_from_the_source_checkpoints_fail(
    file, old, new, problem, checkpoint, tmp_path
):
    edit_json(checkpoint / "generation_config.json", eos_token_id=[EOS, 400])
    changed = shutil.copytree(checkpoint, tmp_path / "changed")
    (changed / file).write_text((changed / file).read_text().replace(old, new))

    evidence = await Packaged(changed, tmp_path, original=checkpoint).verified()

    assert evidence.verdict == "failed"
    assert problem in evidence.summary
