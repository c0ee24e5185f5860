"""A tokenizer's special tokens and chat templates, read without loading the tokenizer."""

from typing import Any

from modelyard.core.text import decode
from modelyard.packaging.sources.base import Source


def read_chat_template(source: Source) -> str:
    """Return the default chat template, or "" if there is none."""
    if "chat_template.jinja" in source.layout.names:
        return decode(source.read("chat_template.jinja"), "chat_template.jinja")
    saved = source.optional_json("tokenizer_config.json").get("chat_template")
    return named_templates(saved).get("default", "")


def special_tokens(config: dict[str, Any]) -> dict[str, str]:
    texts = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def named_templates(template: Any) -> dict[str, str]:
    """Return a config's chat templates by name. A single one is named `default`."""
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}
    named = template if isinstance(template, dict) else {"default": template}
    return {name: source for name, source in named.items() if isinstance(source, str)}
