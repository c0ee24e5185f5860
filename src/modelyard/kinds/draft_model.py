"""Inspecting the draft model that a spec names for speculative decoding."""

from collections.abc import Iterator
from contextlib import contextmanager

from gguf import TokenType
from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.engines.base import Engine
from modelyard.engines.registry import DRAFTING_ENGINE, ENGINES
from modelyard.packaging.formats import FORMATS
from modelyard.packaging.gguf.header import Header
from modelyard.packaging.gguf.preview import preview_header
from modelyard.packaging.inspection import SubmittedSource
from modelyard.packaging.model_classes import require_generative
from modelyard.packaging.sources.base import Source
from modelyard.schemas.artifact import TOKENIZER
from modelyard.schemas.checkpoint import DRAFT_QUANT, Draft
from modelyard.schemas.launch import AUTO_ENGINE
from modelyard.schemas.layout import CONFIG
from modelyard.schemas.spec import Spec


def inspect_draft(served: SubmittedSource, header: Header | None, settings: Settings) -> Draft:
    """Pin the draft model. Raise unless one engine runs both models, on one vocabulary.

    `header` is that of the served model's GGUF file, or None if it would be in another format.
    """
    engine = ENGINES[DRAFTING_ENGINE](settings)
    with _naming_the_key(f"Leave it out, or serve a model with --engine {engine.name}."):
        if not header or served.spec.engine not in (AUTO_ENGINE, engine.name):
            message = f"Only the {engine.name} engine runs one, and another would serve this model."
            raise ModelyardError(Code.INVALID_SPEC, message)
        engine.require_gguf(header)
        vocabulary = _vocabulary(served)
    with _naming_the_key("Name the 16-bit checkpoint of a small model of the same family."):
        return _inspect(served, vocabulary, engine)


@contextmanager
def _naming_the_key(hint: str) -> Iterator[None]:
    """Name the spec's key in any error, and replace a hint that is meant for another case."""
    try:
        yield
    except ModelyardError as error:
        message = f"'draft_model' cannot be used. {error.message}"
        is_refusal = error.is_a(Code.INVALID_SPEC, Code.UNSUPPORTED)
        raise ModelyardError(error.code, message, hint if is_refusal else error.hint) from None


def _inspect(served: SubmittedSource, vocabulary: dict[int, str], engine: Engine) -> Draft:
    assert served.spec.draft_model
    draft = SubmittedSource(Spec(source=served.spec.draft_model), served.sources)
    if draft.form != "weights" or draft.prequantized:
        message = f"{draft.spec.source} is an adapter, a single file or a quantized checkpoint."
        raise ModelyardError(Code.INVALID_SPEC, message)
    require_generative(draft.source.read_json(CONFIG), draft.source.location)
    shape = draft.decoder_shape()
    engine.require_gguf(preview_header(draft.architecture()))
    _require_same_vocabulary(vocabulary, _vocabulary(draft))
    size = FORMATS["gguf"].estimate_bytes(shape, DRAFT_QUANT)
    return Draft(checkpoint=draft.pin(), shape=shape, bytes=size)


def _require_same_vocabulary(served: dict[int, str], draft: dict[int, str]) -> None:
    """Either model may have more tokens, as after a fine-tune adds some, but no id may differ."""
    if differing := [id for id in served.keys() & draft.keys() if served[id] != draft[id]]:
        id = min(differing)
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"The two vocabularies differ: token {id} is {served[id]!r:.60} in the served model, "
            f"and {draft[id]!r:.60} in the draft model.",
        )


def _vocabulary(submitted: SubmittedSource) -> dict[int, str]:
    """Return the tokens by id. An adapter's tokenizer replaces its base's."""
    if submitted.form == "gguf":
        fields = submitted.gguf_headers[0].fields
        tokens, types = fields["tokenizer.ggml.tokens"], fields.get("tokenizer.ggml.token_type", [])
        padding = {id for id, type in enumerate(types) if type == TokenType.UNUSED}
        return {id: token for id, token in enumerate(tokens) if id not in padding}
    for source in filter(None, submitted.model):
        if TOKENIZER in source.layout.names:
            return {id: token for token, id in _read_tokenizer(source).get_vocab().items()}
    message = f"{submitted.spec.source} has no {TOKENIZER} to compare the vocabularies by."
    raise ModelyardError(Code.INVALID_SPEC, message)


def _read_tokenizer(source: Source) -> Tokenizer:
    data = source.read(TOKENIZER)
    try:
        return Tokenizer.from_buffer(data)
    except ValueError as error:
        message = f"{TOKENIZER} in {source.location} cannot be read: {error!s:.200}"
        raise ModelyardError(Code.INVALID_CHECKPOINT, message) from None
