"""Texts as chats, for the embedders and rerankers that sentence-transformers gives messages."""

from collections.abc import Sequence
from functools import cache
from itertools import takewhile

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.encoding import ChatInput, Encoding
from modelyard.schemas.generation import Message, TemplateOptions
from modelyard.serving.prompter import Prompter
from modelyard.serving.template import ChatTemplate

_ROLES = {1: ("user",), 2: ("query", "document")}  # by the number of texts
_FILLERS = "0", "1 2 3 4"  # Two texts that end in different tokens.


class ChatTokenizer:
    """Renders and tokenizes a text or a pair. Every method blocks, and so does the constructor."""

    def __init__(self, prompter: Prompter, chat: ChatInput, context: int) -> None:
        known = ChatTemplate(prompter.template, {}).variable_names()
        variables = {name: value for name, value in chat.variables.items() if name in known}
        options = TemplateOptions(variables, content_as_parts=chat.content_as_parts)
        self._prompter, self._chat, self._context = prompter.for_request(options), chat, context
        self._suffix = cache(self._find_suffix)

    def tokenize(self, prompt: str, *texts: str) -> tuple[list[int], bool]:
        """Return the token ids, and whether they were truncated.

        A long chat loses its end, but keeps the template's last tokens, where the score is read.
        """
        ids = self._ids(prompt, texts)
        if len(ids) <= self._context:
            return ids, False
        suffix = self._suffix(prompt, len(texts))[-self._context :]
        return ids[: self._context - len(suffix)] + suffix, True

    def _ids(self, prompt: str, texts: Sequence[str]) -> list[int]:
        finished = not self._chat.add_generation_prompt
        text = self._prompter.render(_messages(prompt, texts), finished=finished)
        return self._prompter.tokenize(text)

    def _find_suffix(self, prompt: str, count: int) -> list[int]:
        first, second = (self._ids(prompt, [filler] * count)[::-1] for filler in _FILLERS)
        common = takewhile(lambda ids: ids[0] == ids[1], zip(first, second, strict=False))
        return [id for id, _ in common][::-1]


def require_usable_template(template: ChatTemplate, encoding: Encoding) -> None:
    """Raise unless every text reaches the rendered chat. If one did not, all would score alike."""
    chat = encoding.chat
    assert chat
    roles = _ROLES[1 if encoding.task == "embed" else 2]

    def unusable(problem: str) -> ModelyardError:
        return ModelyardError(
            Code.UNSUPPORTED,
            f"sentence-transformers would apply this model's chat template, which {problem}.",
            f"Save the model with a template that renders {' and '.join(roles)} messages, "
            "or with none.",
        )

    def render(changed: str | None) -> str:
        messages = _messages(encoding.prefix, [_FILLERS[role == changed] for role in roles])
        if chat.content_as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        try:
            return template.render(
                messages, add_generation_prompt=chat.add_generation_prompt, variables=chat.variables
            )
        except ModelyardError as error:
            raise unusable(f"fails ({error.message.removesuffix('.')})") from None

    template.validate()
    if encoding.task == "embed" and "task" in template.variable_names() - chat.variables.keys():
        raise unusable("reads the variable task")
    unchanged = render(None)
    if dropped := [role for role in roles if render(role) == unchanged]:
        raise unusable(f"leaves out the {' and the '.join(dropped)} message")


def _messages(prompt: str, texts: Sequence[str]) -> list[Message]:
    turns = [("system", prompt)] if prompt else []
    turns += zip(_ROLES[len(texts)], texts, strict=True)
    return [{"role": role, "content": content} for role, content in turns]
