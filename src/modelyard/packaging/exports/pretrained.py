"""Exporting a safetensors artifact as a folder that transformers' `from_pretrained` loads."""

import json
from collections.abc import Iterator
from typing import Any

from modelyard.core.markup import code_block
from modelyard.packaging.exports.base import Bundle, ExportSource
from modelyard.packaging.exports.chat_template import standalone_templates, template_warnings
from modelyard.schemas.artifact import PROMPTING
from modelyard.schemas.layout import CONFIG, TOOL_TEMPLATE

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}
_NOT_IN_GENERATION_CONFIG = ("presence_penalty", "frequency_penalty", "seed")

_LOAD = """\
from transformers import {auto_class}, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = {auto_class}.from_pretrained(".")
"""
_CHAT = """\
messages = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
"""
_COMPLETION = 'inputs = tokenizer("Once upon a time", return_tensors="pt")\n'
_DECODE = 'print(tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True))'


def export_pretrained(source: ExportSource) -> Bundle:
    tokens = source.prompting.special_tokens
    templates = standalone_templates(source, tokens)
    configs = {
        _TOKENIZER_CONFIG: json.loads(source.read(_TOKENIZER_CONFIG))
        | tokens
        | {"model_max_length": source.context},
        "generation_config.json": _generation_config(source),
    }
    texts = {name: json.dumps(values, indent=2) + "\n" for name, values in configs.items()}
    texts |= {_TEMPLATE_FILES[name]: template for name, template in templates.items()}
    stops = f", stop_strings={source.stops!r}, tokenizer=tokenizer" if source.stops else ""
    generate = f"(ids,) = model.generate(**inputs{stops})\n"
    is_multimodal = "vision_config" in (config := json.loads(source.read(CONFIG)))
    auto_class = "AutoModelForImageTextToText" if is_multimodal else "AutoModelForCausalLM"
    code = _LOAD.format(auto_class=auto_class)
    code += (_CHAT if templates else _COMPLETION) + generate + _DECODE
    return Bundle(
        library="transformers",
        copies=source.copies(without=(PROMPTING, *texts)),
        texts=texts,
        usage=f"With transformers, in this folder:\n\n{code_block(code, 'python')}",
        warnings=[*template_warnings(source), *_warnings(source, config)],
    )


def _generation_config(source: ExportSource) -> dict[str, Any]:
    sampling = source.sampling
    config: dict[str, Any] = {
        "eos_token_id": source.end_tokens or None,
        "do_sample": bool(sampling.temperature),
        "repetition_penalty": sampling.repetition_penalty,
    }
    if sampling.temperature:  # transformers rejects these with greedy decoding.
        config |= sampling.model_dump(include={"temperature", "top_k", "top_p", "min_p"})
    if sampling.max_tokens:
        return config | {"max_new_tokens": sampling.max_tokens}
    return config | {"max_length": source.context}


def _warnings(source: ExportSource, config: dict[str, Any]) -> Iterator[str]:
    for key in _NOT_IN_GENERATION_CONFIG:
        if getattr(source.generation, key) is not None:
            yield f"generation.{key} is not exported: generation_config.json has no such key."
    if source.stops:
        yield "Stop strings must be passed to `generate`, as in the model card's example."
    if quantization := config.get("quantization_config"):
        method = quantization.get("quant_method")
        yield f"To load these weights, transformers needs the package that supports {method}."
