"""Translates a constraint by choice, regex or grammar into the syntax that an engine enforces.

The cost depends on the constraint, so the gateway translates it in a helper process.
"""

from typing import Literal

from modelyard.core.errors import Code, ModelyardError

GrammarSyntax = Literal["lark", "gbnf"]


def cannot_enforce_grammar(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.UNSUPPORTED,
        f"The engine cannot enforce this constraint: {reason.rstrip('.'):.300}.",
        "Fix it, or simplify it.",
    )
