"""Each artifact format's exporter. A flow's format has none, since only Modelyard runs a flow."""

from collections.abc import Callable

from modelyard.packaging.exports.base import Bundle, ExportSource
from modelyard.packaging.exports.gguf import export_gguf
from modelyard.packaging.exports.onnx import export_onnx
from modelyard.packaging.exports.pretrained import export_pretrained
from modelyard.packaging.formats import Gguf, Onnx, Pretrained, Safetensors

# An exporter blocks on the store and on the template sandbox, so call it from a thread.
EXPORTERS: dict[str, Callable[[ExportSource], Bundle]] = {
    Gguf.name: export_gguf,
    Safetensors.name: export_pretrained,
    Pretrained.name: export_pretrained,
    Onnx.name: export_onnx,
}
