"""Models that sentence-transformers saved give that library's outputs, or are refused by name."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import safetensors.torch
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from modelyard import ModelyardError
from modelyard.core.progress import ignore_progress
from modelyard.jobs import encode
from modelyard.jobs.export.modules import load_layers
from modelyard.jobs.reference import sentence_transformers as reference
from modelyard.jobs.specs import EncodeJob
from modelyard.packaging.sources.local import FolderSource
from modelyard.serving.protocol.encoding import EmbeddingsRequest
from modelyard.serving.rows import EncoderTokenizer
from tests.support import encoders
from tests.support.checkpoints import END_OF_TURN, edit_json
from tests.support.encoders import Exported
from tests.support.packaged import inspect_checkpoint
from tests.support.sentence_transformers import (
    PAIR_TEMPLATE,
    write_base,
    write_cross_encoder,
    write_embedder,
)

MODEL_CONFIG, TRANSFORMER_CONFIG = "config_sentence_transformers.json", "sentence_bert_config.json"
IDENTITY, TANH = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Tanh"
TEXTS = ["Where is Turin?", "", "the quick brown fox " * 60]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its first Dense module is a pickle in a folder of another name, and it lower-cases."""
    folder = write_embedder(tmp_path_factory.mktemp("embedder") / "model")
    (folder / "heads").mkdir()
    weights = (folder / "2_Dense").rename(folder / "heads" / "first") / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    edit_module(folder, 2, path="heads/first")
    edit_json(folder / TRANSFORMER_CONFIG, do_lower_case=True)
    return folder


@pytest.fixture(scope="module")
def exported(embedder, tmp_path_factory):
    return Exported(embedder, tmp_path_factory.mktemp("exported"))


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cross-encoder") / "model"
    return write_cross_encoder(folder, activation_fn=torch.nn.Tanh(), max_length=41)


def edit_module(folder, index, **changes):
    listed = json.loads((folder / "modules.json").read_text())
    listed[index] |= changes
    (folder / "modules.json").write_text(json.dumps(listed))


def encoding_of(source, tmp_path, **keys):
    return inspect_checkpoint(source, tmp_path, **keys)[1].encoding


async def embed(encoder, **fields):
    request = EmbeddingsRequest.parse(json.dumps({"model": "m", "input": TEXTS} | fields).encode())
    body = request.render(await encoder.execute(await request.prepare(encoder)), encoder.encoding)
    return [item["embedding"] for item in body["data"]]


async def assert_scores_like_the_library(encoder, source):
    model = CrossEncoder(str(source), local_files_only=True)
    for query in (TEXTS[0], TEXTS[2] * 2):
        served = await encoder.score([{"role": "user", "content": query}], TEXTS)
        expected = model.predict([(query, text) for text in TEXTS], batch_size=1)
        np.testing.assert_allclose(np.concatenate(served.items), expected, atol=1e-4)
        assert served.cut == [query != TEXTS[0]] * 2 + [True]


async def verdict_if_misread(exported, encoder, **misread):
    """Verify a release whose encoding is wrong on both sides, as a fault in reading makes it."""
    right = encoder.encoding, encoder.rows, encoder.launch
    encoder.encoding = encoder.encoding.model_copy(update=misread)
    encoder.launch = encoder.launch.model_copy(update={"context": encoder.encoding.max_tokens})
    encoder.rows = EncoderTokenizer(exported.folder, encoder.encoding, encoder.launch.context)
    with patch.object(reference, "read_encoding", return_value=encoder.encoding):
        evidence = await exported.verified(encoder)
    encoder.encoding, encoder.rows, encoder.launch = right
    return evidence.verdict


async def test_an_embedder_gives_the_librarys_vectors_with_each_prompt(embedder, exported):
    model = SentenceTransformer(str(embedder), local_files_only=True)
    cases = [
        ({}, model.encode),
        ({"prompt_name": "query"}, partial(model.encode, prompt_name="query")),
        ({"input_type": "search_query", "prompt_name": "query"}, model.encode_query),
        ({"input_type": "document"}, model.encode_document),
        ({"input_type": "passage"}, model.encode_document),
    ]

    async with exported.served() as encoder:
        served = [await embed(encoder, **fields) for fields, _ in cases]

    for vectors, (fields, run) in zip(served, cases, strict=True):
        np.testing.assert_allclose(vectors, run(TEXTS), atol=1e-5, err_msg=str(fields))
    assert np.shape(served) == (5, 3, 16)


@pytest.mark.parametrize(
    ("fields", "param", "text"),
    [
        ({"prompt_name": "title"}, "prompt_name", "query, document, topic"),
        ({"input_type": "clustering"}, "input_type", "query, document, topic"),
        ({"prompt_name": "topic", "input_type": "query"}, "input_type", "different prompts"),
        ({"input": [[1, 2]]}, "input", "check_embedding_ctx_length=False"),
    ],
)
async def test_a_bad_request_for_embeddings_says_what_to_send(fields, param, text, exported):
    async with exported.served() as encoder:
        with pytest.raises(ModelyardError, match=text) as refused:
            await embed(encoder, **fields)

    assert (refused.value.http_status, refused.value.param) == (400, param)


async def test_an_embedder_verifies_unless_its_config_is_misread(exported):
    prompts = exported.inputs.encoding.prompts
    faults = [
        {"prefix": ""},
        {"prompts": prompts | {"query": "Question: "}},
        {"prompts": {"document": prompts["document"]}},
        {"pool_prompt": True},
        {"max_tokens": 47},
    ]

    async with exported.served() as encoder:
        evidence = await exported.verified(encoder)
        verdicts = [await verdict_if_misread(exported, encoder, **fault) for fault in faults]

    assert (evidence.verdict, evidence.metrics["max_error"] < 1e-5) == ("passed", True), evidence
    assert verdicts == ["failed"] * 5


async def test_a_release_with_a_shorter_context_verifies(exported, monkeypatch):
    monkeypatch.setattr(exported, "launch", exported.launch.model_copy(update={"context": 32}))

    async with exported.served() as encoder:
        evidence = await exported.verified(encoder)

    assert evidence.verdict == "passed", evidence


async def test_a_cross_encoder_has_its_saved_activation_or_fails(cross_encoder, tmp_path):
    exported = Exported(cross_encoder, tmp_path)

    async with exported.served() as encoder:
        await assert_scores_like_the_library(encoder, cross_encoder)
        verdicts = [
            await verdict_if_misread(exported, encoder, activation=activation)
            for activation in ("tanh", "sigmoid")
        ]

    assert verdicts == ["passed", "failed"]


def write_causal_reranker(folder):
    base = write_base(folder.with_name("base"), "llama", "ForCausalLM", PAIR_TEMPLATE)
    template = {"add_generation_prompt": True, "question": " Relevant?", "unread": 1}
    transformer = Transformer(
        base, transformer_task="text-generation", processing_kwargs={"chat_template": template}
    )
    CrossEncoder(
        modules=[transformer, LogitScore(300, 301)],
        prompts={"web": "Judge a web search.", "code": "Judge code."},
        default_prompt_name="web",
    ).save(str(folder), create_model_card=False)


def write_decoder_with_a_head(folder):
    """It lists no modules, and its template ends with its pad token."""
    write_base(
        folder, "llama", "ForSequenceClassification", PAIR_TEMPLATE, pad_token_id=END_OF_TURN
    )


@pytest.mark.parametrize("write", [write_causal_reranker, write_decoder_with_a_head])
async def test_a_decoder_reranker_is_given_a_query_and_a_document(write, tmp_path):
    write(source := tmp_path / "model")
    exported = Exported(source, tmp_path)

    async with exported.served() as encoder:
        await assert_scores_like_the_library(encoder, source)
        evidence = await exported.verified(encoder)

    assert (exported.inputs.task, evidence.verdict) == ("rerank", "passed"), evidence


def test_a_causal_lm_is_a_reranker_only_if_its_template_has_no_user(tmp_path):
    chat = PAIR_TEMPLATE + "{{ messages | selectattr('role', 'eq', 'user') | list }}"
    reranker = write_base(tmp_path / "reranker", "llama", "ForCausalLM", PAIR_TEMPLATE)
    assistant = write_base(tmp_path / "assistant", "llama", "ForCausalLM", chat)

    assert encoding_of(reranker, tmp_path).score_tokens == ["yes", "no"]
    assert encoding_of(assistant, tmp_path) is None


@pytest.mark.parametrize(
    ("saved", "config", "activation"),
    [
        (TANH, {"sentence_transformers": {"activation_fn": IDENTITY}}, "tanh"),
        (None, {"sentence_transformers": {"activation_fn": IDENTITY}}, "none"),
        (None, {"sbert_ce_default_activation_function": "torch.nn.Tanh"}, "tanh"),
        (None, {"sentence_transformers": {"version": "4.0.1"}}, "sigmoid"),
    ],
)
def test_the_activation_is_found_where_each_version_saved_it(
    saved, config, activation, cross_encoder, tmp_path
):
    source = shutil.copytree(cross_encoder, tmp_path / "model")
    edit_json(source / "config.json", **config)
    if not saved:  # Earlier versions wrote none of these.
        for name in ("modules.json", MODEL_CONFIG, TRANSFORMER_CONFIG):
            (source / name).unlink()

    theirs = type(CrossEncoder(str(source), local_files_only=True).activation_fn).__name__
    assert encoding_of(source, tmp_path).activation == activation
    assert theirs.replace("Identity", "none").lower() == activation


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (MODEL_CONFIG, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL_CONFIG, {"default_prompt_name": "title"}, "default_prompt_name"),
        (MODEL_CONFIG, {"truncate_dim": 0}, "truncate_dim"),
        (TRANSFORMER_CONFIG, {"query_length": 8}, "query_length"),
        (TRANSFORMER_CONFIG, {"config_args": {"num_hidden_layers": 0}}, "config_args"),
        (TRANSFORMER_CONFIG, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (TRANSFORMER_CONFIG, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER_CONFIG, {"processing_kwargs": {"text": {"padding": True}}}, "text.padding"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("4_Dense/config.json", {"activation_function": "torch.seed"}, "torch.seed"),
        ("4_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("4_Dense/config.json", {"module_output_name": "other"}, "module_input_name"),
        ("4_Dense/model.safetensors", None, "lacks 4_Dense/model.safetensors"),
        ("modules.json", None, "has no modules.json"),
        (2, {"type": "my_package.Dense"}, "my_package.Dense"),
        (2, {"path": "../elsewhere"}, "a path inside the checkpoint"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(
    file, changes, named, embedder, tmp_path
):
    source = shutil.copytree(embedder, tmp_path / "model")
    if isinstance(file, int):
        edit_module(source, file, **changes)
    elif changes:
        edit_json(source / file, **changes)
    else:
        (source / file).unlink()

    with pytest.raises(ModelyardError, match=named):
        encoding_of(source, tmp_path)


def test_a_template_that_would_score_every_pair_alike_is_refused(tmp_path):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    source = write_base(
        tmp_path / "model", "llama", "ForSequenceClassification", template, sentence_transformers={}
    )

    with pytest.raises(ModelyardError, match="leaves out the query and the document"):
        encoding_of(source, tmp_path)


def test_the_original_must_be_saved_in_the_same_way(embedder, tmp_path):
    with pytest.raises(ModelyardError, match="Drop --original"):
        encoding_of(embedder, tmp_path, original=encoders.write(tmp_path / "bare", head=""))


def test_the_reference_imports_no_class_that_is_not_listed(cross_encoder, exported, tmp_path):
    source = shutil.copytree(cross_encoder, tmp_path / "model")
    encoding = encoding_of(source, tmp_path)
    edit_json(source / MODEL_CONFIG, activation_fn="torch.seed")
    original = FolderSource(source, None, exported.store.checksums).pin()
    job = EncodeJob(original=original, encoding=encoding, texts=[["a", "b"]])

    with pytest.raises(ModelyardError, match=r"activation_fn torch\.seed"):
        encode.run(job, exported.place, ignore_progress)


@pytest.mark.parametrize(
    ("state", "message"),
    [({"linear.weight": range(3)}, "code is never run"), ({}, "not those that its config")],
)
def test_a_dense_module_takes_only_its_own_tensors(state, message, embedder, exported, tmp_path):
    source = shutil.copytree(embedder, tmp_path / "model")
    torch.save(state, source / "heads" / "first" / "pytorch_model.bin")

    with pytest.raises(ModelyardError, match=message):
        load_layers(source, exported.inputs.encoding.layers)
