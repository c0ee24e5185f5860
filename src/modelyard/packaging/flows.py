"""A flow's file, read and never run."""

import ast

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.text import decode

MAX_FLOW_BYTES = 1_000_000


def checked_flow(data: bytes, name: str) -> str:
    """Its text, once that is known to be Python with one of the two functions."""
    hint = "Define `async def flow(request, models)`, or `def predict(requests)`."
    if len(data) > MAX_FLOW_BYTES:
        raise ModelyardError(Code.TOO_LARGE, f"{name} is over 1 MB.", "Keep data outside it.")
    try:
        tree = ast.parse(text := decode(data, name), name)
    except (SyntaxError, ValueError) as error:
        message = f"{name} is not valid Python: {error}."
        raise ModelyardError(Code.INVALID_FILE, message, "Mend it.") from None
    defined = {(type(node), getattr(node, "name", "")) for node in tree.body}
    if len(defined & {(ast.AsyncFunctionDef, "flow"), (ast.FunctionDef, "predict")}) != 1:
        message = f"{name} should have one of the two functions that a flow can be."
        raise ModelyardError(Code.INVALID_FILE, message, hint)
    return text
