"""Finding a row's prompt in the layouts of public instruction, chat and preference datasets."""

import re
from collections.abc import Callable
from os.path import commonprefix
from typing import Any

from modelyard.client.datasets.chats import chat_in, without_reply
from modelyard.client.datasets.columns import (
    CHAT_COLUMNS,
    EXPECTED_COLUMNS,
    EXTRA_INPUT_COLUMNS,
    FALLBACK_COLUMNS,
    PART_COLUMNS,
    PROMPT_COLUMNS,
    REPLY_COLUMNS,
    SYSTEM_COLUMNS,
    TASK_COLUMNS,
)
from modelyard.client.datasets.images import find_image
from modelyard.client.datasets.rows import DatasetRow
from modelyard.schemas.generation import Message, Prompt

PROMPT_HINT = (
    "Give each prompt as text, as a list of messages, "
    f"or under one of: {', '.join(PROMPT_COLUMNS)}."
)
_INPUT_COLUMNS = tuple(
    name
    for name in dict.fromkeys(
        (*PROMPT_COLUMNS, *PART_COLUMNS, *SYSTEM_COLUMNS, *EXTRA_INPUT_COLUMNS)
    )
    if name != "chosen"
)
# In a training example that is formatted as one string, one of these opens the assistant's turn.
_REPLY_MARKER = re.compile(
    r"### (?:Response|Assistant|Output):|\n\nAssistant:|\[/INST\]|<\|assistant\|>"
    r"|<\|im_start\|>assistant|<\|start_header_id\|>assistant<\|end_header_id\|>"
    r"|<start_of_turn>model"
)

Found = tuple[Prompt, list[str]] | None  # A prompt, and the columns that it came from.


def find_prompt(row: DatasetRow) -> None:
    """Set the row's prompt, and record which columns went into it. It may have no prompt."""
    if not (found := next(filter(None, (layout(row) for layout in _LAYOUTS)), None)):
        return
    prompt, row.used = found
    if isinstance(prompt, list):
        row.reply = prompt[-1] if prompt[-1]["role"] == "assistant" else row.reply
        prompt = without_reply(prompt)
    if prompt:
        row.prompt = _with_earlier_turns(row, prompt)
        row.unused = [name for name in row.present(*_INPUT_COLUMNS) if name not in row.used]


def _chat(row: DatasetRow) -> Found:
    """Read OpenAI's or ShareGPT's chat, or one that a preference pair shares."""
    for name in row.present(*CHAT_COLUMNS, "chosen"):
        if not (chat := chat_in(row, name)) or (name == "chosen" and not without_reply(chat)):
            continue
        # Many datasets give a one-turn prompt as text too, which completion models can take.
        turns, text = without_reply(chat), row.get("prompt", *TASK_COLUMNS)
        is_given_as_text = len(turns) == 1 and _repeats(text, turns[0]["content"])
        if name == "messages" or not is_given_as_text:
            return chat, [name]
        row.reply = chat[-1] if chat[-1]["role"] == "assistant" else None
    return None


def _prompt_column(row: DatasetRow) -> Found:
    """Read `prompt`, as TRL has it, unless it is an Alpaca example formatted with its answer."""
    name = "messages" if "messages" in row.cells else "prompt"  # It can only be text by now.
    if chat := chat_in(row, name):
        return chat, [name]
    if not isinstance(prompt := row.get(name), str):
        return None
    if _repeats(prompt, row.get("instruction")) and _ends_with_reply(row, prompt):
        return None
    others = [n for n in row.present("text", *TASK_COLUMNS) if not _repeats(prompt, row.get(n))]
    row.rivals = [n for n in others if n != "input" and not _repeats(row.get(n), prompt)]
    if "input" in others and not row.rivals:
        return f"{prompt}\n\n{_as_text(row, 'input')}", [name, "input"]
    return prompt, [name]


def _parts(row: DatasetRow) -> Found:
    """Join the columns of Alpaca, Dolly, OpenOrca, SQuAD or GSM8K."""
    if not (tasks := row.present(*TASK_COLUMNS)):
        return None
    if len(tasks) == 1 and (chat := chat_in(row, tasks[0])):
        return chat, tasks
    names = row.present(*PART_COLUMNS)
    parts = [_as_text(row, name) for name in names]
    if isinstance(text := row.get("text"), str):
        if not _repeats(text, row.get(*tasks)):
            hint = "Rename text to context if it is part of the prompt, or else to another name."
            raise row.error(f"has both {tasks[0]} and text", hint)
        awaits_reply = text.rstrip().endswith(":") and not _ends_with_reply(row, text)
        if awaits_reply and all(_repeats(text, part) for part in parts):
            return text, ["text"]
    return "\n\n".join(dict.fromkeys(parts)), names


def _text(row: DatasetRow) -> Found:
    """Read `text`, without the reply if it is a formatted training example."""
    if chat := chat_in(row, "text"):
        return chat, ["text"]
    if not isinstance(text := row.get("text"), str):
        return None
    if row.present("label", "entities"):  # An encoder is to judge all of it.
        return text, ["text"]
    if (start := _reply_start(text)) and text[start:].strip():
        row.notes.append("The reply that ends `text` is not sent. Name it `prompt` to send it all.")
        return text[:start], ["text"]
    if _ends_with_reply(row, text):
        if {name.strip().lower() for name in row.record} & {*TASK_COLUMNS}:
            return None  # The row's instruction is empty, so `text` holds only the answer.
        row.notes.append("`text` is sent whole, though it ends with the row's answer.")
    return text, ["text"]


def _fallback(row: DatasetRow) -> Found:
    names = [name for name in FALLBACK_COLUMNS if isinstance(row.get(name), str)]
    if not names:
        return None
    used = [*row.present("context", "passage"), names[0]]
    return "\n\n".join(_as_text(row, name) for name in used), used


def _first_turn(row: DatasetRow) -> Found:
    """Read MT-Bench's `turns`, which are all the user's."""
    if chat := chat_in(row, "turns"):
        return chat, ["turns"]
    if not (turns := row.get_list("turns")):
        return None
    if len(turns) > 1:
        row.notes.append("Only the first of `turns` is sent, since the others follow a reply.")
    first = turns[0].get("content") if isinstance(turns[0], dict) else turns[0]
    return (first, ["turns"]) if isinstance(first, str) else None


def _implicit_prompt(row: DatasetRow) -> Found:
    """Read the start that the two texts of a preference pair have in common."""
    chosen, rejected = row.get("chosen"), row.get("rejected")
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        return None
    if {name.strip().lower() for name in row.record} & {"prompt", *TASK_COLUMNS}:
        return None  # These are bare replies, and the row's prompt is empty.
    shared = commonprefix([chosen, rejected])  # noqa: RUF071
    if not (end := _reply_start(shared)) and chosen != rejected:
        whole_words = re.match(r".*\S(?=\s)", shared, re.DOTALL)
        end = whole_words.end() if whole_words else 0
    row.reply = {"role": "assistant", "content": chosen[end:].strip()}
    return (chosen[:end], ["chosen", "rejected"]) if end else None


# The first layout that finds a prompt in a row is used.
_LAYOUTS: tuple[Callable[[DatasetRow], Found], ...] = (
    _chat,
    _prompt_column,
    _parts,
    _text,
    _fallback,
    _first_turn,
    _implicit_prompt,
    find_image,
)


def _with_earlier_turns(row: DatasetRow, prompt: Prompt) -> Prompt:
    """Put the row's system prompt and history before its prompt."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if history := _history(row):
        prompt = chat = [*history, *chat]
        row.used.insert(0, "history")
    if names := row.present(*SYSTEM_COLUMNS):
        system = {"role": "system", "content": _as_text(row, names[0])}
        prompt = chat if chat[0] == system else [system, *chat]
        row.used.insert(0, names[0])
    return prompt


def _history(row: DatasetRow) -> list[Message]:
    """Return the turns under `history`, which LLaMA-Factory stores as pairs of texts."""
    if chat := chat_in(row, "history"):
        return chat
    if row.get("history") == "[]":
        del row.cells["history"]  # This is how a table spells an empty history.
    if not all(map(_is_pair_of_texts, pairs := row.get_list("history"))):
        return []
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair_of_texts(pair: Any) -> bool:
    return isinstance(pair, list) and [*map(type, pair)] == [str, str]


def _as_text(row: DatasetRow, name: str) -> str:
    if chat_in(row, name):
        hint = "Put the whole conversation under messages, and remove the other columns."
        raise row.error(f"has a chat under {name}, beside other parts of a prompt", hint)
    value = row.get(name)
    is_paragraphs = name in ("context", "passage") and isinstance(value, list)
    return "\n\n".join(map(str, value)) if is_paragraphs else str(value)


def _repeats(whole: Any, part: Any) -> bool:
    """Return whether one text contains another, ignoring differences in whitespace."""
    are_texts = isinstance(whole, str) and isinstance(part, str)
    return are_texts and " ".join(part.split()) in " ".join(whole.split())


def _reply_start(text: str) -> int:
    """Return where the assistant's last turn starts in a formatted example, or else 0."""
    return max((marker.end() for marker in _REPLY_MARKER.finditer(text)), default=0)


def _ends_with_reply(row: DatasetRow, text: str) -> bool:
    if start := _reply_start(text):
        return bool(text[start:].strip())
    answer = row.get(*EXPECTED_COLUMNS, *REPLY_COLUMNS)
    before_end_token = re.sub(r"(?:</s>|<\|\w+\|>|<eos>)$", "", text.rstrip()).rstrip()
    return answer is not None and before_end_token.endswith(str(answer).strip())
