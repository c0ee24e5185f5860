"""Exporting an ONNX artifact, for ONNX Runtime.

Its files are unchanged. The model card's example does what the gateway does around the graph.
"""

from collections.abc import Callable

from modelyard.core.markup import code_block
from modelyard.packaging.exports.base import Bundle, ExportSource
from modelyard.schemas.encoding import ENCODING_FILE, SIGNATURE_FILE, Encoding
from modelyard.schemas.tasks import ENCODING, Task

_TEXT_EXAMPLE = """\
import numpy as np
import onnxruntime
from tokenizers import Tokenizer

session = onnxruntime.InferenceSession("model.onnx")
tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.encode_special_tokens = {escapes_control_tokens}
tokenizer.enable_truncation({context}, direction="{side}")


def run({parameters}):
    row = tokenizer.encode({arguments})
    inputs = dict(input_ids=row.ids, attention_mask=row.attention_mask, token_type_ids=row.type_ids)
{pooling_mask}\
    batch = {{i.name: np.array([inputs[i.name]], np.int64) for i in session.get_inputs()}}
    output = session.run(None, batch)[0][0]
    return {result}"""
_POOLING_MASK = """\
    mask = tokenizer.encode(prompt).special_tokens_mask if prompt else [1]
    unpooled = len(mask) - mask[-1]  # Pooling leaves out the prompt.
    inputs["pooling_mask"] = [index >= unpooled for index in range(len(row))]
"""
_IMAGE_EXAMPLE = """\
import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model.onnx")
steps = json.loads(Path("preprocessing.json").read_text())


def run(file):
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    size, (width, height) = steps["resize"], steps["crop"]
    if isinstance(size, int):  # It is the shorter edge.
        size = [size * edge // min(page.size) for edge in page.size]
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    page = page.resize(size, steps["resample"]).crop((left, top, left + width, top + height))
    pixels = np.asarray(page) * steps["scale"] + steps["offset"]
    pixels = pixels[..., ::-1] if steps["is_bgr"] else pixels
    batch = {{"pixel_values": pixels.transpose(2, 0, 1)[None].astype(np.float32)}}
    output = session.run(None, batch)[0][0]
    return {result}"""
_GRAPH_EXAMPLE = """\
import onnxruntime

session = onnxruntime.InferenceSession({file!r})
for port in (*session.get_inputs(), *session.get_outputs()):
    print(port.name, port.type, port.shape)"""

_ACTIVATIONS = {
    "softmax": "np.exp(output - np.logaddexp.reduce(output, axis=-1, keepdims=True))",
    "sigmoid": "np.exp(-np.logaddexp(0, -output))",
    "tanh": "np.tanh(output)",
    "none": "output",
}
_OUTPUTS = {
    "embed": "`run` returns a text's embedding. Pooling and normalization are in the graph.",
    "classify": "`run` returns a score for each of the `labels` in `encoding.json`.",
    "rerank": "`run` returns a relevance score.",
    "entities": "`run` returns each token's scores for the `labels` in `encoding.json`.",
}
_CHAT_WARNING = (
    "The model reads chats, which the graph does not format. Render each input with the "
    "chat_template and special_tokens in prompting.json, and any chat settings in encoding.json."
)
_ENTITIES_WARNING = (
    "The graph scores tokens. Joining them into entities, and splitting a long text into windows, "
    "are not exported."
)


def export_onnx(source: ExportSource) -> Bundle:
    return _EXPORTERS[source.manifest.task](source)


def _text_encoder(source: ExportSource) -> Bundle:
    encoding = Encoding.model_validate_json(source.read(ENCODING_FILE))
    task, is_chat = encoding.task, _reads_chats(source, encoding)
    prompts = "".join(encoding.prompts.values())
    has_control_tokens = is_chat or any(token in prompts for token in source.control_tokens)
    if is_chat:
        parameters, arguments = "rendered_chat", "rendered_chat, add_special_tokens=False"
    else:
        first, *rest = names = ["query", "document"] if task == "rerank" else ["text"]
        parameters = ", ".join([*names, f"prompt={encoding.prefix!r}"])
        form = "({}).lower()" if encoding.lower_case and not encoding.library else "{}"
        arguments = ", ".join(map(form.format, [f"prompt + {first}", *rest]))
    code = _TEXT_EXAMPLE.format(
        escapes_control_tokens=not has_control_tokens,
        context=source.context,
        side="left" if is_chat else "right",
        parameters=parameters,
        arguments=arguments,
        pooling_mask="" if is_chat or encoding.pool_prompt else _POOLING_MASK,
        result=_ACTIVATIONS[encoding.activation],
    )
    named = " `encoding.json` has the model's named `prompts`." if prompts else ""
    bundle = _bundle(source, code, _OUTPUTS[task] + named)
    bundle.warnings += [_CHAT_WARNING] if is_chat else []
    bundle.warnings += [_ENTITIES_WARNING] if task == "entities" else []
    return bundle


def _reads_chats(source: ExportSource, encoding: Encoding) -> bool:
    if encoding.library:
        return bool(encoding.chat)
    is_reward_model = encoding.task == "rerank" and encoding.is_decoder
    return bool(is_reward_model and source.prompting.chat_template)


def _image_classifier(source: ExportSource) -> Bundle:
    activation = Encoding.model_validate_json(source.read(ENCODING_FILE)).activation
    code = _IMAGE_EXAMPLE.format(result=_ACTIVATIONS[activation])
    return _bundle(source, code, f"{_OUTPUTS['classify']} It takes images of 8 bits a channel.")


def _user_graph(source: ExportSource) -> Bundle:
    explanation = f"Pass the inputs to `session.run` by name. `{SIGNATURE_FILE}` lists them too."
    return _bundle(source, _GRAPH_EXAMPLE.format(file=source.manifest.weights), explanation)


def _bundle(source: ExportSource, code: str, explanation: str) -> Bundle:
    usage = f"With ONNX Runtime, in this folder:\n\n{code_block(code, 'python')}\n\n{explanation}"
    return Bundle(library="onnx", copies=source.copies(), usage=usage)


_EXPORTERS: dict[Task, Callable[[ExportSource], Bundle]] = {
    **dict.fromkeys(ENCODING, _text_encoder),
    "classify_image": _image_classifier,
    "tensor": _user_graph,
}
