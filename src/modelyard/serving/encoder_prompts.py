"""Chooses which of an encoder's saved prompts a request gets."""

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.encoding import BUILT_IN_PROMPTS, Encoding

# Cohere's and NVIDIA's names for the two sides of a search.
_INPUT_TYPES = {"search_query": "query", "search_document": "document", "passage": "document"}


def named_prompts(encoding: Encoding) -> dict[str, str]:
    return (BUILT_IN_PROMPTS if encoding.task == "embed" else {}) | encoding.prompts


def choose_prompt(
    encoding: Encoding, prompt_name: str | None, input_type: str | None = None
) -> str | None:
    """Return the text of the prompt that a request names, or None for the default one."""
    if not encoding.revision:  # It was released without its prompts, and keeps its outputs.
        return None
    prompts = named_prompts(encoding)
    if input_type is not None and input_type not in prompts:
        input_type = _INPUT_TYPES.get(input_type, input_type)
    chosen = set()
    for field, name in (("prompt_name", prompt_name), ("input_type", input_type)):
        if name is None:
            continue
        if name not in prompts:
            message = f"'{field}' cannot be {name!r:.80}: the model has no such prompt."
            hint = (
                f"Leave it out, or use one of: {', '.join(prompts)}."
                if prompts
                else "Leave it out."
            )
            raise ModelyardError(Code.INVALID_REQUEST, message, hint, param=field)
        chosen.add(prompts[name])
    if len(chosen) > 1:
        message = "'prompt_name' and 'input_type' name different prompts."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Send only one.", param="input_type")
    return next(iter(chosen), None)
