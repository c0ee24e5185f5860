"""Fuzz targets for our own parsers. Each takes any bytes, and raises only if it has found a bug.

Usage: python -m tests.fuzzing.targets TARGET [libFuzzer's options] [CORPUS]
"""

import io
import json
import struct
import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["modelyard"]) if __name__ == "__main__" else nullcontext():
    from modelyard.client.datasets.uploaded import reading_upload
    from modelyard.client.eval_files import read_eval_file
    from modelyard.client.request_files import write_requests
    from modelyard.core.errors import ModelyardError
    from modelyard.packaging import safetensors
    from modelyard.packaging.gguf import header, prebuilt
    from modelyard.schemas.generation import Delta
    from modelyard.schemas.tasks import ROUTES
    from modelyard.serving.postprocessing import ToolCallParser
    from modelyard.serving.tool_calls import TOOL_FORMATS

SCRATCH = tempfile.TemporaryDirectory()


class Target(NamedTuple):
    run: Callable[[bytes], object]  # It returns something true if the input was accepted.
    seeds: list[bytes]
    words: list[str]  # The fuzzer's dictionary.


def gguf_header(data):
    with suppress(ModelyardError):
        found = header.read_header(io.BytesIO(data), "model.gguf")
        for info in found.tensors:
            assert info.shape
            assert found.data_offset + info.offset <= len(data)
        shape = prebuilt.shape_of([found], "model.gguf")
        assert min(shape.max_context, shape.width, shape.cache_bytes_per_token) > 0
        prebuilt.require_known_tokenizer(found)
        return prebuilt.quant_of(found), prebuilt.read_prompting(found)


def _gguf_seed():
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    def field(key, value):
        if isinstance(value, str):
            return text(key) + struct.pack("<I", 8) + text(value)
        if isinstance(value, int):
            return text(key) + struct.pack("<II", 4, value)
        return text(key) + struct.pack("<IIQ", 9, 8, len(value)) + b"".join(map(text, value))

    counts = ("context_length", "embedding_length", "block_count", "attention.head_count")
    counts += ("attention.head_count_kv", "attention.key_length", "attention.sliding_window")
    fields = {"general.architecture": "a", "general.alignment": 8, "general.file_type": 7}
    fields |= {f"a.{key}": 2 for key in (*counts, "ssm.inner_size", "full_attention_interval")}
    fields |= {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "smollm"}
    fields |= {"tokenizer.ggml.tokens": ["x", "y"], "tokenizer.ggml.eos_token_id": 1}
    fields["tokenizer.chat_template"] = "t"
    start = b"GGUF" + struct.pack("<IQQ", 3, 1, len(fields))
    tensor = text("ssm_conv1d.weight") + struct.pack("<IQQIQ", 2, 2, 2, 0, 0)
    return start + b"".join(map(field, fields, fields.values())) + tensor + bytes(32)


def safetensors_header(data):
    """The first byte says whether the rest is the whole file, or only the JSON of its header."""
    is_json, data = data[:1] == b"j", data[1:]
    file = Path(SCRATCH.name, "model.safetensors")
    file.write_bytes(struct.pack("<Q", len(data)) + data + bytes(64) if is_json else data)
    with suppress(ModelyardError):
        tensors = safetensors.open_safetensors(file)
        for tensor in tensors.values():
            assert tensor.read_all().size == tensor.size <= file.stat().st_size
        return tensors


_TENSORS = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "BF16", "shape": [2, 4], "data_offsets": [0, 16]},
    "b": {"dtype": "F32", "shape": [], "data_offsets": [16, 20]},
}
_TOOLS = {"f": {"properties": {"a": {"type": "string"}, "b": {"$ref": "#/x"}}, "x": {"enum": [1]}}}


def tool_calls(data):
    """The first two bytes choose the format and the size of the streamed chunks."""
    if len(data) < 2:
        return None
    format, text = TOOL_FORMATS[data[0] % len(TOOL_FORMATS)], data[2:].decode(errors="replace")

    def parse(size):
        parser = ToolCallParser(format, _TOOLS)
        deltas = [Delta(0, text[start : start + size]) for start in range(0, len(text), size)]
        for delta in (deltas := [*deltas, Delta(0, finish="stop")]):
            parser.parse(delta)
        calls = [(call.name, json.loads(call.arguments)) for call in deltas[-1].calls]
        return "".join(delta.text for delta in deltas), calls

    content, calls = parse(len(text) or 1)
    assert parse(data[1] % 8 + 1) == (content, calls)
    assert all(name == "f" and isinstance(arguments, dict) for name, arguments in calls)
    assert calls or content == text
    return calls


_JSON_CALL = '{"name": "f", "arguments": {"a": "x", "b": [1.5, null]}}'
_CALLS = {
    "Mistral": '[TOOL_CALLS]f[CALL_ID]a[ARGS]{"a": "x"}',
    "gpt-oss": '<|start|>assistant to=functions.f<|message|>{"a": "x"}',
    "Gemma 4": '<|tool_call>call:f{a:<|"|>x<|"|>,b:[1,{c:true}]}<tool_call|>Done.',
    "GLM": "<tool_call>f<arg_key>b</arg_key><arg_value>['\\x41']</arg_value></tool_call>",
    "Qwen3.5": "<tool_call><function=f><parameter=a>\n1\n</parameter></function></tool_call>",
    "Hermes": f"So. <tool_call>{_JSON_CALL}</tool_call>",
    "Granite 3": f"<|tool_call|>[{_JSON_CALL}]",
    "LFM2": "<|tool_call_start|>[f(a='\\U00000041', b={'c': None})]<|tool_call_end|>",
    "OLMo 3": '<function_calls>f(a="x")\nf(b=1e3)</function_calls>',
    "Llama 3": _JSON_CALL,
}
_SUFFIXES = ".jsonl", ".csv", ".json", ".txt"
_TASKS = "chat", "completion", "rerank", "classify_image"


def dataset(data):
    """The first byte chooses the suffix, and the task that the file is read for as a batch."""
    if not data:
        return None
    suffix, task = _SUFFIXES[data[0] % 4], _TASKS[data[0] // 4 % 4]
    file, requests = Path(SCRATCH.name, f"dataset{suffix}"), Path(SCRATCH.name, "requests")
    file.write_bytes(data[1:])
    accepted = False
    with reading_upload():
        with suppress(ModelyardError):
            accepted |= bool(read_eval_file(file).model_dump_json())
        with suppress(ModelyardError):
            write_requests(file, requests, "m", {}, lambda _: ("m:v1", task), [*ROUTES.values()])
            accepted |= all(map(json.loads, requests.read_bytes().splitlines()))
    return accepted


_CALL = {"function": {"name": "f", "arguments": "{}"}}
_USER = {"role": "user", "content": [{"text": "Hi"}]}
_ROWS = [
    {"prompt": "Hi", "expected": "4", "tags": "a,b", "id": 1, "tolerance": 0.5},
    {"messages": [_USER, {"role": "assistant", "tool_calls": [_CALL]}]},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
    {"instruction": "Add", "input": "1", "output": "2", "history": [["a", "b"]], "system": "s"},
    {"question": "Who?", "context": ["A"], "answers": {"text": ["B"]}},
    {"query": "q", "documents": ["a", "b"], "label": 0, "choices": ["a"], "tools": [_CALL]},
    {"chosen": "\n\nHuman: Hi\n\nAssistant: A", "rejected": "\n\nHuman: Hi\n\nAssistant: B"},
    {"text": "Ada", "entities": [{"start": 0}], "image": {"path": "data:image/png;base64,AA=="}},
    {"custom_id": "a", "method": "POST", "url": ROUTES["chat"], "body": {"model": "m"}},
]
_TABLES = [
    'prompt;expected;tolerance;grader\nHi;"1,5";0,1;number\n',
    'id,messages,label,choices\n1,"[{""role"": ""user"", ""content"": ""Hi""}]",4.0,"[\'a\']"\n',
]
_JSON_WORDS = ["null", "true", "[]", "{}", '""', "-1", "1e999", "NaN", "0.5", "\\ud800", "[[[[[[[["]

TARGETS = {
    "gguf": Target(gguf_header, [_gguf_seed()], ["split.count", "a.ssm.state_size"]),
    "safetensors": Target(
        safetensors_header,
        [b"j" + json.dumps(_TENSORS).encode()],
        [*_JSON_WORDS, '"U8"', '"I64"', '"F8_E4M3"', "9" * 20],
    ),
    "tool_calls": Target(
        tool_calls,
        [bytes([n, 2]) + _CALLS[each.name].encode() for n, each in enumerate(TOOL_FORMATS)],
        [*_JSON_WORDS, *(marker for each in TOOL_FORMATS for marker in each.markers)],
    ),
    "datasets": Target(
        dataset,
        [b"\0" + json.dumps(row).encode() for row in _ROWS]
        + [b"\1" + table.encode() for table in _TABLES]
        + [b"\2" + json.dumps(_ROWS[:2], indent=1).encode(), b"\3Hi\nThere"],
        [*_JSON_WORDS, *(f'"{key}": ' for key in {key: 0 for row in _ROWS for key in row})],
    ),
}

if __name__ == "__main__":
    atheris.Setup([sys.argv[0], *sys.argv[2:]], TARGETS[sys.argv[1]].run)
    atheris.Fuzz()
