"""Adapts an error's advice, which is written for the command line, to the reader of a page."""

import re

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.keys import Caller, Role

# What a page offers in place of each command, and of each flag.
_COMMANDS = {"`modelyard logs`": "the release's log", "`modelyard list`": "the Models page"}
_FLAGS = {
    "--quant": "“Quantization”",
    "--max-kl": "“Fidelity limit”",
    "--max-latency": "“Latency limit”",
    "--eval FILE": "“Eval file”",
    "--base": "“Base model”",
    "--original": "“Source checkpoint”",
    "--engine": "`engine` under “Other spec keys”",
    "--swap": "`swap = true` under “Other spec keys”",
    "add --model": "set `outside.model` under “Other spec keys”",
    "Give --model": "Choose one under “Model”",
    "--share": "the canary share",
}
_CODE = re.compile("`[^`]*`")
_NOT_ON_PAGES = re.compile(r"(?<![\w-])--[a-z]|/openapi\.json")
_FOR_OPERATORS = re.compile(r"`modelyard |\badmin\b|\blog\b|/v1/models")
_FOR_VOTERS = {
    Code.CONTEXT_EXCEEDED.text: "Send a shorter message, or start a new conversation.",
    Code.FORBIDDEN.text: "Your key can only vote.",
    Code.CONFLICT.text: "Try again later.",
}


def adapt(error: ModelyardError, reader: Caller | None) -> ModelyardError:
    """Return the error with only the advice that this reader can follow on a page."""
    if reader and reader.role is Role.VOTER:
        is_temporary = error.http_status == 429 or error.http_status >= 500
        hint = "Try again in a moment." if is_temporary else _FOR_VOTERS.get(error.code, "")
    else:
        hint = for_page(error.hint, is_operator=bool(reader and reader.has(Role.SUBMITTER)))
    adapted = ModelyardError(error.code, error.message, hint, param=error.param)
    adapted.retry_after = error.retry_after
    return adapted


def for_page(text: str, *, is_operator: bool = True) -> str:
    """Name form fields in place of flags, and drop each sentence whose flag no page has."""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", text)
    usable = (each for each in sentences if is_operator or not _FOR_OPERATORS.search(each))
    return " ".join(filter(None, map(_reword, usable)))


def _reword(sentence: str) -> str:
    for command, page in _COMMANDS.items():
        sentence = sentence.replace(command, page)
    if "`modelyard " in sentence:  # Any flags in it are that command's.
        return sentence
    for flag, field in _FLAGS.items():
        sentence = sentence.replace(flag, field)
    is_unusable = _NOT_ON_PAGES.search(_CODE.sub("", sentence))
    return "" if is_unusable else sentence[:1].upper() + sentence[1:]
