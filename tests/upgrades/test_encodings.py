"""A stored encoder keeps its outputs when a later version reads its checkpoint differently."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer

from modelyard.checks.fidelity.outputs import OutputFidelity
from modelyard.core.digest import digest_of
from modelyard.packaging import encoders
from modelyard.pipeline.planning import recipe_key
from modelyard.schemas.checks import FidelityCheck
from modelyard.schemas.encoding import ENCODING_FILE, Encoding
from modelyard.serving.protocol.encoding import EmbeddingsRequest
from tests.support.batches import ended, lines_of, submit
from tests.support.checkpoints import edit_json
from tests.support.encoders import Exported, write_embedder
from tests.support.packaged import inspect_checkpoint
from tests.support.servers import UNCHECKED, running

# What version 0.1.0 stored for the checkpoint below, without its prompts and its truncate_dim.
STORED = {
    "task": "embed",
    "max_tokens": 128,
    "labels": [],
    "activation": "none",
    "is_decoder": False,
    "pad_token": 0,
    "pooling": ["mean"],
    "normalize": False,
    "lower_case": False,
    "prefix": "",
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = write_embedder(tmp_path_factory.mktemp("saved") / "m", pooling_mode_mean_tokens=True)
    edit_json(folder / "tokenizer_config.json", pad_token="<|end|>")
    config = {"prompts": {"query": "query: "}, "truncate_dim": 8}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def inputs(source, tmp_path):
    new = inspect_checkpoint(source, tmp_path)[1]
    return SimpleNamespace(new=new, stored=new.model_copy(update={"encoding": Encoding(**STORED)}))


async def test_a_rebuilt_artifact_keeps_its_outputs_and_verifies(source, tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "read_encoding", lambda _: Encoding(**STORED))
    rebuilt = Exported(source, tmp_path)
    request = EmbeddingsRequest(model="m", input="Hello", input_type="query")

    async with rebuilt.served() as encoder:
        (vector,) = (await encoder.execute(await request.prepare(encoder))).items
        evidence = await rebuilt.verified(encoder)

    tokens = transformers.AutoTokenizer.from_pretrained(source)("Hello", return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(source)(**tokens)[0][0].detach()
    np.testing.assert_allclose(vector, hidden.mean(0), atol=1e-5)
    assert evidence.verdict == "passed"
    assert (rebuilt.folder / ENCODING_FILE).read_text() == json.dumps(STORED, indent=2)


def test_only_the_stored_release_finds_the_stored_artifact(inputs):
    without_encoding = recipe_key(inputs.new.model_copy(update={"encoding": None}), "f32")

    assert recipe_key(inputs.stored, "f32") == without_encoding
    assert recipe_key(inputs.new, "f32") != without_encoding


async def test_only_the_stored_release_finds_evidence_from_transformers(inputs):
    async def key(inputs):
        served = SimpleNamespace(replicas="same", engine_version="1", hardware="same")
        subject = SimpleNamespace(
            inputs=inputs,
            identity=AsyncMock(return_value=served),
            original=AsyncMock(return_value=inputs.original),
        )
        context = SimpleNamespace(subject=subject, config=FidelityCheck())
        return await OutputFidelity().cache_key(context)

    content, prompts = inputs.new.original.content, FidelityCheck().prompts
    stored_key = digest_of(1, "same", "1", "same", content, prompts)
    assert await key(inputs.stored) == stored_key
    assert await key(inputs.new) != stored_key


def test_a_checkpoint_that_was_read_rightly_is_read_alike(tmp_path):
    folder = write_embedder(tmp_path / "model", pooling_mode_mean_tokens=True)
    config = folder / "config_sentence_transformers.json"
    config.write_text(json.dumps({"prompts": {"query": "", "document": ""}}))
    same = inspect_checkpoint(folder, tmp_path)[1].encoding
    edit_json(config, truncate_dim=8)
    corrected = inspect_checkpoint(folder, tmp_path)[1].encoding

    assert [Encoding(**STORED).reads_like(each) for each in (same, corrected)] == [True, False]


@pytest.mark.slow
def test_a_new_release_has_the_correction_and_a_stored_one_is_not_taken_for_it(source, tmp_path):
    body = {"model": "embedder", "input": "Hello", "prompt_name": "query"}
    unknown = body | {"prompt_name": "title"}

    with running(tmp_path, access_log=False) as yard:
        first = yard.client.release(source, name="embedder", checks=UNCHECKED)
        live = yard.post("/v1/embeddings", **body)
        refused = yard.http.post("/v1/embeddings", json=unknown)
        batch = ended(yard.openai, submit(yard.openai, [body, unknown], "/v1/embeddings"))
        (answered,) = lines_of(yard.openai, batch.output_file_id)
        (failed,) = lines_of(yard.openai, batch.error_file_id)
        repeated = yard.client.release(source, name="embedder", checks=UNCHECKED)
        with closing(sqlite3.connect(tmp_path / "modelyard.db")) as database, database:
            change = "UPDATE releases SET inputs = json_set(inputs, '$.encoding', json(?))"
            database.execute(change, [json.dumps(STORED)])
        corrected = yard.client.release(source, name="embedder", checks=UNCHECKED, wait=False)

    expected = SentenceTransformer(str(source), local_files_only=True).encode_query("Hello")
    for reply in (live, answered["response"]["body"]):
        np.testing.assert_allclose(reply["data"][0]["embedding"], expected, atol=1e-5)
    assert (refused.status_code, failed["response"]["status_code"]) == (400, 400)
    assert [release.version for release in (first, repeated, corrected)] == [1, 1, 2]
