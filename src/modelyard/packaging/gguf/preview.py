"""The header that a conversion would write, so that an engine can refuse it before any download."""

from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter

from modelyard.packaging.architectures.base import Architecture
from modelyard.packaging.gguf.header import Header, TensorInfo


def preview_header(architecture: Architecture) -> Header:
    """Return the hyperparameters and the tensors' names. Types, shapes and offsets are dummies."""
    writer = GGUFWriter(None, architecture.gguf_architecture)
    architecture.write_metadata(writer)
    names = [*architecture.derived_tensors(), *(weight.name for weight in architecture.weights())]
    return Header(
        {key: field.value for key, field in writer.kv_data[0].items()},
        [TensorInfo(name, (), Type.F32, 0) for name in names],
    )
