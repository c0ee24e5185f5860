"""ONNX files that users bring, which are served unchanged and take raw tensors."""

from modelyard.core.settings import Settings
from modelyard.core.text import refuse_lfs_pointer
from modelyard.core.validation import parse
from modelyard.engines.registry import select_format
from modelyard.jobs.specs import AdoptJob
from modelyard.kinds.base import COMMON_KEYS, overrides_of
from modelyard.kinds.onnx_base import OnnxKind
from modelyard.packaging.inspection import SubmittedSource
from modelyard.schemas.checkpoint import Inputs, Shape
from modelyard.schemas.keys import Caller
from modelyard.schemas.quant import AS_GIVEN
from modelyard.schemas.spec import Spec
from modelyard.serving.tensors import Inference, TensorEndpoint


class OnnxFileKind(OnnxKind):
    name, description = "tensor", "an ONNX file"
    spec_keys = (*COMMON_KEYS, "samples")
    endpoint_type = TensorEndpoint

    def recognizes(self, submitted: SubmittedSource) -> bool:
        return submitted.form == "onnx"

    def inspect(self, submitted: SubmittedSource, settings: Settings) -> Inputs:
        spec, source = submitted.spec, submitted.source
        with source.open(name := source.layout.names[0]) as stream:
            refuse_lfs_pointer(stream.read(64), name)
        return Inputs(
            kind=self.name,
            task="tensor",
            format=select_format(["onnx"], spec.engine, overrides_of(spec), settings),
            checkpoint=source.pin(),
            original=None,
            shape=Shape(architecture="onnx", parameters=0),
            ready_made=AS_GIVEN,
        )

    def validate(self, spec: Spec, caller: Caller) -> None:
        super().validate(spec, caller)
        for sample in spec.samples:
            parse(Inference, sample)

    def packaging_job(self, inputs: Inputs, quant: str, settings: Settings) -> AdoptJob:
        return AdoptJob(checkpoint=inputs.checkpoint, samples=[])
