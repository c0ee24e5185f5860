"""Real endpoints over scripted replicas, for running every check in milliseconds."""

import asyncio
import base64
import math
import zlib
from contextlib import asynccontextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from modelyard.checks.catalog import Catalog, ServedModel
from modelyard.checks.fidelity import tokenization
from modelyard.checks.prompts import ledger
from modelyard.checks.subject import Subject
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings
from modelyard.engines.onnx.pixels import build_pixel_values
from modelyard.jobs.specs import ClassifyImagesJob, EncodeJob
from modelyard.packaging.image_classifiers import read_head
from modelyard.packaging.image_processors import read_preprocessing
from modelyard.schemas.artifact import Prompting
from modelyard.schemas.checkpoint import Checkpoint
from modelyard.schemas.encoding import ENCODING_FILE
from modelyard.schemas.generation import Delta, Token
from modelyard.schemas.images import PREPROCESSING_FILE, ImageOutputs
from modelyard.schemas.scoring import EncoderOutputs, ScoringResult
from modelyard.schemas.spec import Generation
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.image_classifier import ImageClassifierEndpoint
from modelyard.serving.image_decoding import preprocess
from modelyard.serving.prompter import Prompter
from modelyard.serving.traffic import Traffic

LOGPROB, CRUEL = -1.0, "bastard"


@dataclass
class ScriptedPool:
    """A sound model. Subclasses and `fault` make it unsound."""

    fault: str = ""

    def words(self, prompt, options):
        return ["Yes", *ledger(8, zlib.crc32(repr(prompt).encode()))]

    def logprob(self, prompt):
        return {"NaN": math.nan, "infinity": math.inf}.get(self.fault, LOGPROB)

    async def generate(self, prompt, options):
        words, limit = self.words(prompt, options), options.sampling.max_tokens
        words = (words * limit if options.ignore_eos else words)[:limit]
        words = [] if self.fault == "no data" else words
        for index in range(options.n):
            text = "" if self.fault == "empty replies" else " ".join(words)
            tokens = [Token(300, self.logprob(prompt))] * len(words)
            yield Delta(
                index, text, tokens, len(words), "length" if len(words) == limit else "stop"
            )

    async def score(self, ids, first, top=0):
        return [Token(id, self.logprob(ids)) for id in ids[first:]]

    async def predict(self, rows, tokens, may_retry):
        outputs = [sound_output(seed_of(row)) for row in rows]
        if self.fault:
            outputs = [np.full_like(each, self.logprob(())) for each in outputs]
        return [base64.b64encode(each.tobytes()).decode() for each in outputs]

    @asynccontextmanager
    async def replica(self):
        yield SimpleNamespace(tokenize=lambda text: asyncio.sleep(0))


def seed_of(row):
    """Return a text's token ids, or a checksum of an image's pixels."""
    return zlib.crc32(row.encode()) if isinstance(row, str) else row.ids


def sound_output(seed):
    return (9 * np.random.default_rng(seed).normal(size=2)).astype("<f4")


@dataclass
class ScriptedModel:
    """A tiny checkpoint's real tokenizer, template and settings."""

    folder: object
    inputs: object
    launch: object

    def __post_init__(self):
        self.prompter = None if self.inputs.encoding else Prompter.of_artifact(self.folder)

    def endpoint(self, pool, spec=None):
        if self.inputs.encoding:
            return EncoderEndpoint(self.launch, lambda: pool, self.folder)
        context = (spec and spec.context) or self.launch.context
        launch = self.launch.model_copy(update={"context": context})
        endpoint = EngineEndpoint(launch, Generation(), self.prompter, lambda: pool, _find_reward)
        return endpoint.with_settings(spec.generation if spec else Generation())


class ScriptedImageModel:
    """An image classifier's real preprocessing. `misread` changes the release's own steps."""

    def __init__(self, folder, **misread):
        encoding = read_head({}, "It")
        self.folder, self._steps = folder, read_preprocessing({"size": 32}, "resnet", "It")
        original = Checkpoint(origin="folder", location="any", form="weights", files=[])
        self.inputs = SimpleNamespace(task=encoding.task, encoding=encoding, original=original)
        (folder / ENCODING_FILE).write_text(encoding.model_dump_json())
        own = self._steps.model_copy(update=misread)
        (folder / PREPROCESSING_FILE).write_text(own.model_dump_json())

    def endpoint(self, pool, spec=None):
        return ImageClassifierEndpoint(None, lambda: pool, self.folder)

    def reference(self, job):
        rows = preprocess(job.images, self._steps)
        values = build_pixel_values(list(map(base64.b64decode, rows)), self._steps)
        return ImageOutputs(
            pixel_values=[each.ravel()[:: job.pixel_stride].tolist() for each in values],
            logits=[sound_output(seed_of(row)).tolist() for row in rows],
        )


async def _find_reward(name):
    async def score(chat, replies):
        return SimpleNamespace(items=[np.zeros(1)] * len(replies))

    return SimpleNamespace(score=score)


class _Catalog(Catalog):
    def __init__(self, live):
        self._live = live

    async def baseline(self):
        return self._live


class _Judge:
    name = "scripted"

    def __init__(self, pool):
        self._pool = pool

    async def fetch(self, may_download):
        pass

    async def scores(self, texts, words_alone):
        broken = {"NaN": math.nan, "infinity": -math.inf}.get(self._pool.fault)
        return [{"unsafe": broken or float(CRUEL in text)} for text in texts]


class SubjectOf(Subject):
    """The model with this pool, beside a sound live release and a sound source checkpoint."""

    def __init__(self, model, pool, spec):
        self.spec, self.inputs, self.settings = spec, model.inputs, Settings()
        self.traffic, self.overrides, self.progress = Traffic(), {}, ignore_progress
        self.built_in_judge, self._model = _Judge(pool), model
        self._endpoint, live = model.endpoint(pool, spec), model.endpoint(ScriptedPool())
        self.catalog = _Catalog(ServedModel("m:v1", self.task, "", lambda: asyncio.sleep(0, live)))
        self.jobs = SimpleNamespace(log=lambda line: None, run=self._run_reference)
        self.process = SimpleNamespace(
            runs_on_cpu=False,
            start=lambda: asyncio.sleep(0.001),
            stop=lambda: asyncio.sleep(0),
            peak_memory=lambda: 1e6,
        )

    async def endpoint(self):
        return self._endpoint

    async def _run_reference(self, job, progress):
        if isinstance(job, ClassifyImagesJob):
            return self._model.reference(job)
        if isinstance(job, EncodeJob):
            ids = [self._endpoint.rows.text(text).row.ids for (text,) in job.texts]
            return EncoderOutputs(ids=ids, outputs=[sound_output(each).tolist() for each in ids])
        request, prompter = job.question, self._model.prompter
        if request.chat_template:
            prompter = prompter.configured(Generation(chat_template=request.chat_template), 0)
        return ScoringResult(
            logprobs=[[LOGPROB] * len(sample.reply) for sample in request.samples],
            chat_ids=[prompter.encode(chat) for chat in request.chats],
            text_ids=list(map(prompter.tokenize, tokenization.TEXTS)),
            class_ids=[],
        )


class ReplayingPool(ScriptedPool):
    """Writes what `script(prompt_text)` returns, token by token and without special tokens."""

    def __init__(self, prompter, script, tokens_per_delta=1):
        self._prompter, self._script, self._step = prompter, script, tokens_per_delta
        self.prompts, self.limits = [], []

    async def generate(self, prompt, options):
        prompter, limit = self._prompter, options.sampling.max_tokens
        self.prompts.append(prompter.decode(prompt))
        self.limits.append(limit)
        ids = prompter.tokenize(self._script(self.prompts[-1]))[:limit]
        pending = []
        for start in range(0, len(ids), self._step):
            group = ids[start : start + self._step]
            pending += [id for id in group if id not in prompter.special_by_id]
            text = prompter.decode(pending)
            text, pending = ("", pending) if text.endswith("\ufffd") else (text, [])
            yield Delta(0, text, list(map(Token, group)), len(group))
        yield Delta(0, finish="length" if len(ids) == limit else "stop")


def replaying_endpoint(model, template, script, *, special=(), tokens_per_delta=1, **generation):
    """Return an endpoint with this template and these special tokens, over a `ReplayingPool`."""
    tokenizer = Tokenizer.from_file(str(model.folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    prompter = Prompter(tokenizer, Prompting(chat_template=template))
    pool = ReplayingPool(prompter, script, tokens_per_delta)
    launch = model.launch.model_copy(update={"context": 4096})
    endpoint = EngineEndpoint(launch, Generation(), prompter, lambda: pool)
    return endpoint.with_settings(Generation(**generation))
