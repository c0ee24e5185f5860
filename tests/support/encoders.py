"""Tiny random encoders, and the pipeline's parts for them without its processes."""

import json
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import torch
import transformers

from modelyard.checks.fidelity import outputs
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings
from modelyard.jobs import encode, export, store
from modelyard.jobs.specs import ExportJob, JobPaths, StoreJob
from modelyard.schemas.artifact import Provenance, Recipe
from modelyard.schemas.launch import Launch
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.storage.artifacts import ArtifactStore
from modelyard.targets.local import LocalTarget
from tests.support import checkpoints
from tests.support.packaged import inspect_checkpoint

_MODULES = "sentence_transformers.models"
_SHAPE = {
    "vocab_size": checkpoints.VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}


def write(folder, kind="bert", head="ForSequenceClassification", labels=("a", "b"), **config):
    names = {"id2label": dict(enumerate(labels))}
    settings = transformers.AutoConfig.for_model(kind, **_SHAPE | names | config)
    torch.manual_seed(0)
    getattr(transformers, f"AutoModel{head}").from_config(settings).save_pretrained(folder)
    checkpoints.write_tokenizer("bpe", folder)
    return folder


def write_embedder(folder, modules=("Transformer", "Pooling"), kind="bert", **pooling):
    write(folder, kind, head="")
    listed = [
        {"name": str(n), "path": f"{n}_{name}" if n else "", "type": f"{_MODULES}.{name}"}
        for n, name in enumerate(modules)
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling["word_embedding_dimension"] = _SHAPE["hidden_size"]
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    return folder


class Exported:
    def __init__(self, source, scratch, quant="f32", **keys):
        root = Path(tempfile.mkdtemp(dir=scratch))
        self.store, (self.spec, self.inputs) = (
            ArtifactStore(root),
            inspect_checkpoint(source, root, **keys),
        )
        self.place = JobPaths(store=root, work=self.store.work_folder("test"))
        self.place.work.mkdir(parents=True)
        order = ExportJob(
            checkpoint=self.inputs.checkpoint, encoding=self.inputs.encoding, quant=quant
        )
        contents = export.run(order, self.place, ignore_progress)
        origin = Provenance(
            source="", commit=None, checkpoint="", recipe=Recipe(quant=quant, packager=0)
        )
        self.manifest = store.run(
            StoreJob(contents=contents, provenance=origin), self.place, ignore_progress
        )
        self.folder = self.store.folder(self.manifest.digest)
        self.launch = Launch(
            artifact=self.manifest.digest,
            weights=self.manifest.weights,
            engine="onnx",
            context=self.inputs.shape.usual_context,
            slots=128,
            memory_bytes=0,
        )

    @asynccontextmanager
    async def served(self):
        replica_manager = ReplicaManager(Settings(), self.store, LocalTarget())
        try:
            yield EncoderEndpoint(
                self.launch, partial(replica_manager.pool, self.launch), self.folder
            )
        finally:
            await replica_manager.close()

    async def verified(self, encoder, original=None):
        async def reference(texts):
            order = outputs.reference_job(encoder, original or self.inputs.original, texts)
            return encode.run(order, self.place, ignore_progress)

        return outputs.conclude(
            await outputs.measure(encoder, reference), self.spec.checks.fidelity
        )
