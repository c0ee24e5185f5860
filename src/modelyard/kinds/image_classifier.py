"""Image classifiers, which are exported to ONNX and take images as `data:` URLs."""

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.jobs.specs import ExportImageClassifierJob
from modelyard.kinds.base import COMMON_KEYS
from modelyard.kinds.onnx_base import OnnxKind
from modelyard.packaging import encoders
from modelyard.packaging.image_classifiers import find_preprocessing, read_head
from modelyard.packaging.inspection import SubmittedSource
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.layout import CONFIG, is_image_classifier, is_weights
from modelyard.serving.image_classifier import ImageClassifierEndpoint


class ImageClassifierKind(OnnxKind):
    name, description = "image_classifier", "an image classifier"
    spec_keys = (*COMMON_KEYS, "quant", "original")
    endpoint_type = ImageClassifierEndpoint

    def recognizes(self, submitted: SubmittedSource) -> bool:
        if submitted.form not in ("weights", "adapter"):
            return False
        source = submitted.model.full_weights if submitted.form == "adapter" else submitted.source
        return is_image_classifier(source.read_json(CONFIG))

    def inspect(self, submitted: SubmittedSource, settings: Settings) -> Inputs:
        spec, source = submitted.spec, submitted.source
        if submitted.form == "adapter":
            raise ModelyardError(
                Code.UNSUPPORTED,
                f"{source.location} is an adapter for an image classifier.",
                "Merge it with peft's merge_and_unload, and release the folder that you save.",
            )
        if spec.quant not in (None, "f32"):
            message = f"The quant {spec.quant} does not apply to {self.description}."
            raise ModelyardError(Code.INVALID_SPEC, message, "Leave it out, for f32.")
        if (original := submitted.original) and not is_image_classifier(
            original.full_weights.read_json(CONFIG)
        ):
            message = f"The original, {spec.original}, is not an image classifier."
            raise ModelyardError(Code.INVALID_SPEC, message, "Drop --original, or name one.")
        encoding = read_head(source.read_json(CONFIG), source.location)
        find_preprocessing(source.location, source.layout.names, source.read_json)
        weights_bytes = sum(file.bytes for file in source.files() if is_weights(file.name))
        return Inputs(
            kind=self.name,
            task=encoding.task,
            format=self.choose_format(["onnx"], spec, settings),
            shape=encoders.shape_of(source, encoding, weights_bytes),
            checkpoint=(checkpoint := submitted.pin()),
            original=submitted.pin_original() or checkpoint,
            encoding=encoding,
        )

    def packaging_job(
        self, inputs: Inputs, quant: str, settings: Settings
    ) -> ExportImageClassifierJob:
        assert inputs.encoding
        return ExportImageClassifierJob(checkpoint=inputs.checkpoint, encoding=inputs.encoding)
