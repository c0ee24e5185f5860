"""Encoders: taggers, classifiers, rerankers and embedders, which are exported to ONNX."""

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.jobs.specs import ExportJob
from modelyard.kinds.base import CHECKPOINT_KEYS, COMMON_KEYS
from modelyard.kinds.onnx_base import OnnxKind
from modelyard.packaging import encoders
from modelyard.packaging.inspection import SubmittedSource
from modelyard.packaging.sources.base import Source
from modelyard.packaging.tokenizer_config import read_chat_template, special_tokens
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.encoding import Encoding
from modelyard.schemas.layout import is_weights
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.encoder_chats import require_usable_template
from modelyard.serving.template import ChatTemplate


class EncoderKind(OnnxKind):
    name, description = "encoder", "an encoder"
    spec_keys = (*COMMON_KEYS, *CHECKPOINT_KEYS)
    endpoint_type = EncoderEndpoint

    def recognizes(self, submitted: SubmittedSource) -> bool:
        if submitted.form not in ("weights", "adapter"):
            return False
        return encoders.read_encoding(submitted.model.full_weights) is not None

    def inspect(self, submitted: SubmittedSource, settings: Settings) -> Inputs:
        source = submitted.source
        if submitted.model.base:
            raise ModelyardError(
                Code.UNSUPPORTED,
                f"{source.location} is an adapter for an encoder, which Modelyard cannot merge.",
                "Merge it with peft's merge_and_unload, and release the folder that you save.",
            )
        if method := submitted.prequantized:
            message = f"{source.location} is an encoder that is already quantized, with {method}."
            hint = "Release the 16-bit model that it was made from."
            raise ModelyardError(Code.UNSUPPORTED, message, hint)
        encoding = encoders.read_encoding(source)
        assert encoding
        if encoding.chat:
            tokens = special_tokens(source.optional_json("tokenizer_config.json"))
            require_usable_template(ChatTemplate(read_chat_template(source), tokens), encoding)
        if encoding.library and submitted.original:
            _require_same_library(submitted.original.source, encoding)
        weights_bytes = sum(file.bytes for file in source.files() if is_weights(file.name))
        return Inputs(
            kind=self.name,
            task=encoding.task,
            format=self.choose_format(["onnx"], submitted.spec, settings),
            shape=encoders.shape_of(source, encoding, weights_bytes),
            checkpoint=(checkpoint := submitted.pin()),
            original=submitted.pin_original() or checkpoint,
            encoding=encoding,
        )

    def packaging_job(self, inputs: Inputs, quant: str, settings: Settings) -> ExportJob:
        assert inputs.encoding
        return ExportJob(checkpoint=inputs.checkpoint, encoding=inputs.encoding, quant=quant)


def _require_same_library(original: Source, encoding: Encoding) -> None:
    theirs = encoders.read_encoding(original) if original.layout.form == "weights" else None
    if not theirs or theirs.library != encoding.library:
        raise ModelyardError(
            Code.INVALID_SPEC,
            f"The source is a {encoding.library} model, and the original, {original.location}, "
            "is not.",
            "Drop --original, or name one that sentence-transformers saved in the same way.",
        )
