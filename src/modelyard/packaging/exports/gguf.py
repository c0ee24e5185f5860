"""Exporting a GGUF artifact, for llama.cpp and Ollama. Only the file's metadata changes."""

import shlex
from collections.abc import Iterator

from modelyard.core.markup import code_block
from modelyard.packaging.exports import ollama
from modelyard.packaging.exports.base import Bundle, ExportSource, FileCopy
from modelyard.packaging.exports.chat_template import (
    is_fixed,
    sample_prompt,
    standalone_templates,
    template_warnings,
)
from modelyard.packaging.gguf import prebuilt
from modelyard.packaging.gguf.header import Header, read_header
from modelyard.packaging.gguf.metadata import TokenId, Value, edited_header
from modelyard.schemas.artifact import PROMPTING, TOKENIZER
from modelyard.schemas.checkpoint import DRAFT_WEIGHTS

_CHAT_TEMPLATE = "tokenizer.chat_template"
_END_TOKEN_ROLES = ("eos", "eot", "eom")
# llama-server passes these to every template, beside the file's BOS and EOS tokens.
_SERVER_VARIABLES = {"enable_thinking": True, "date_string": "01 Jan 2000", "datetime": "Jan 01"}
_SAMPLER_ORDER = "penalties;top_k;temperature;top_p;min_p"


def export_gguf(source: ExportSource) -> Bundle:
    manifest = source.manifest
    (file,) = (file for file in manifest.files if file.name == manifest.weights)
    other_parts = source.copies(without=(file.name, DRAFT_WEIGHTS, PROMPTING, TOKENIZER))
    with source.store.open(manifest.digest, file) as stream:
        header = read_header(stream, file.name)
        changes = _sampling_fields(source) | _token_fields(source)
        templates = standalone_templates(source, _SERVER_VARIABLES | _tokens(header, changes))
        prompt = sample_prompt(source, templates["default"], {}) if templates else source.added_bos
        # llama.cpp would add BOS even to a chat whose template has none.
        bos = source.added_bos if prompt.startswith(source.added_bos) else ""
        changes |= {"tokenizer.ggml.add_bos_token": bool(bos)}
        if templates:
            changes |= _chat_fields(source, header, templates)
        new_header = edited_header(stream, header, changes)
    modelfile = ollama.write_modelfile(source, templates.get("default"), bos)
    return Bundle(
        library="gguf",
        # A first part with no tensors may end before its padding.
        copies=[FileCopy(file, new_header, min(header.data_offset, file.bytes)), *other_parts],
        texts={ollama.MODELFILE: modelfile.text},
        usage=_usage(source, is_chat=bool(templates)),
        warnings=[
            *template_warnings(source),
            *_warnings(source, header, templates, bos),
            *modelfile.warnings,
        ],
        license=str(header.fields.get("general.license", "")),
    )


def _sampling_fields(source: ExportSource) -> dict[str, Value | None]:
    sampling = source.sampling
    fields: dict[str, Value | None] = {
        "sequence": _SAMPLER_ORDER,
        "temp": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "penalty_repeat": sampling.repetition_penalty,
        "penalty_last_n": source.context,
        "mirostat": None,  # A prebuilt file may have turned it on.
    }
    return {f"general.sampling.{name}": value for name, value in fields.items()}


def _token_fields(source: ExportSource) -> dict[str, Value | None]:
    ids = dict(zip(_END_TOKEN_ROLES, source.end_tokens, strict=False))
    if source.added_bos:
        ids["bos"] = source.tokenizer.token_to_id(source.added_bos)
    fields: dict[str, Value | None] = {
        f"tokenizer.ggml.{role}_token_id": TokenId(id) for role, id in ids.items()
    }
    return fields | {"tokenizer.ggml.eos_token_ids": source.end_tokens or None}  # Ollama's list.


def _tokens(header: Header, changes: dict[str, Value | None]) -> dict[str, str]:
    """Return the special tokens that llama.cpp will pass to the exported file's template."""
    tokens = prebuilt.read_prompting(header._replace(fields=header.fields | changes)).special_tokens
    return {name: tokens[name] for name in ("bos_token", "eos_token") if name in tokens}


def _chat_fields(
    source: ExportSource, header: Header, templates: dict[str, str]
) -> dict[str, Value | None]:
    fields: dict[str, Value | None] = {
        **{key: None for key in header.fields if key.startswith(_CHAT_TEMPLATE)},
        _CHAT_TEMPLATE: templates["default"],
        f"{_CHAT_TEMPLATE}.tool_use": templates.get("tool_use"),
        "tokenizer.ggml.add_eos_token": False,
    }
    if _has_stray_spaces(source, header, templates["default"]):
        fields["tokenizer.ggml.add_space_prefix"] = False
    return fields


def _has_stray_spaces(source: ExportSource, header: Header, template: str) -> bool:
    """Return whether llama.cpp would add spaces to a chat that the source's tokenizer does not.

    It starts every run of text with SentencePiece's space, even after a control token. Many
    tokenizers do that only at the start of a prompt.
    """
    is_sentencepiece = header.fields["tokenizer.ggml.model"] == "llama"
    if not (is_sentencepiece and header.fields.get("tokenizer.ggml.add_space_prefix", True)):
        return False
    prompt = sample_prompt(source, template, {})
    first = next((token for token in source.control_tokens if prompt.startswith(token)), None)
    if source.generation.persona or not first:
        return False
    return "▁" not in source.tokenizer.encode(f"{first}a", add_special_tokens=False).tokens[1]


def _warnings(
    source: ExportSource, header: Header, templates: dict[str, str], bos: str
) -> Iterator[str]:
    if source.added_bos and not bos:
        yield (
            f"The chat template writes no {source.added_bos}, so the GGUF file adds none to any "
            "prompt. Start a plain completion prompt with it yourself."
        )
    if templates and _has_stray_spaces(source, header, templates["default"]):
        yield (
            "So that chats tokenize as in the release, the GGUF file adds no SentencePiece space "
            "to any prompt. Start a plain completion prompt with a space yourself."
        )
    if extra := source.end_tokens[len(_END_TOKEN_ROLES) :]:
        tokens = ", ".join(str(source.tokenizer.id_to_token(id)) for id in extra)
        yield f"llama.cpp reads three end tokens from a GGUF file, and may not stop at {tokens}."
    if is_fixed(templates.get("default", ""), "enable_thinking"):
        yield "enable_thinking is fixed in the exported template, so a request cannot change it."
    if flags := [flag for flag, _ in _server_settings(source)]:
        yield (
            "A GGUF file cannot hold all of the release's settings, so llama-server needs "
            f"{', '.join(dict.fromkeys(flags))}, as in the model card's command."
        )
    model, pre = (header.fields.get(f"tokenizer.ggml.{key}", "default") for key in ("model", "pre"))
    if model == "gpt2" and pre == "default":
        yield "llama.cpp does not know this tokenizer's rules, and may split text differently."


def _server_settings(source: ExportSource) -> list[tuple[str, object]]:
    """Return llama-server's flags for the settings that have no field in a GGUF file."""
    sampling = source.sampling
    flags = [
        ("--n-predict", sampling.max_tokens),
        ("--presence-penalty", sampling.presence_penalty),
        ("--frequency-penalty", sampling.frequency_penalty),
        ("--seed", source.seed),
        *(("--reverse-prompt", stop) for stop in source.stops),
    ]
    return [(flag, value) for flag, value in flags if value is not None]


def _usage(source: ExportSource, *, is_chat: bool) -> str:
    flags = [("--model", source.manifest.weights), ("--ctx-size", source.context)]
    words = [str(word) for pair in (*flags, *_server_settings(source)) for word in pair]
    server = ["llama-server", "--jinja", *words, *(["--no-escape"] if source.stops else [])]
    name = source.model.lower()
    route = "/v1/chat/completions" if is_chat else "/v1/completions"
    return "\n\n".join(
        [
            f"With llama.cpp, which then serves `{route}`:",
            code_block(shlex.join(server), "sh"),
            "With Ollama:",
            code_block(f"ollama create {name} -f {ollama.MODELFILE}\nollama run {name}", "sh"),
        ]
    )
