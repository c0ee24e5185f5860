"""Static validation of a flow's Python file, which is parsed but never executed here."""

import ast
from collections.abc import Collection, Iterator

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import decode

MAX_FLOW_BYTES = 1_000_000


def checked_flow(data: bytes, name: str) -> str:
    """Return a flow's source code, or raise unless it defines exactly one valid entry point."""
    hint = "Define `async def flow(request, models)`, or `def predict(requests)`."
    if len(data) > MAX_FLOW_BYTES:
        message = f"{name} is larger than 1 MB."
        raise ModelyardError(Code.TOO_LARGE, message, "Keep data out of the file.")
    try:
        tree = ast.parse(text := decode(data, name), name)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        message = f"{name} is not valid Python: {error}."
        raise ModelyardError(Code.INVALID_FILE, message, "Fix the syntax error.") from None
    defined = {(type(node), getattr(node, "name", "")) for node in tree.body}
    if (ast.FunctionDef, "flow") in defined and (ast.FunctionDef, "predict") not in defined:
        raise ModelyardError(Code.INVALID_FILE, f"In {name}, `flow` is not async.", hint)
    if len(defined & {(ast.AsyncFunctionDef, "flow"), (ast.FunctionDef, "predict")}) != 1:
        message = f"{name} must define exactly one of the two functions `flow` and `predict`."
        raise ModelyardError(Code.INVALID_FILE, message, hint)
    return text


def require_declared(text: str, name: str, declared: Collection[str]) -> None:
    """Raise if the flow calls a model that the spec does not declare.

    Only models named by a string literal are found here. Others are checked when they are called.
    """
    for line, model in _find_model_calls(ast.parse(text)):
        if model.partition(":")[0] not in {entry.partition(":")[0] for entry in declared}:
            raise ModelyardError(
                Code.INVALID_SPEC,
                f"{name}, line {line}, calls {model!r:.80}, and flow.models in the spec "
                f"has {', '.join(declared) or 'none':.200}.",
                "Add the model to flow.models, and pass the spec with -f.",
            )


def _find_model_calls(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Yield the line number and model name of each `models.method("name", ...)` call."""
    for flow in tree.body:
        if not (isinstance(flow, ast.AsyncFunctionDef) and flow.name == "flow"):
            continue
        models = [argument.arg for argument in flow.args.args[1:2]]
        for node in ast.walk(flow):
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name(owner), method), [ast.Constant(str(model)), *_]
                ):
                    if owner in models and method != "post":
                        yield node.lineno, model
