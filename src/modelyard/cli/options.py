"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Ref = Annotated[str, Argument(metavar="REF", help="model:v3, or model for its live release.")]
ModelName = Annotated[str, Argument(metavar="MODEL", help="A model's name.")]
Json = Annotated[bool, Option("--json", help="Write only JSON to standard output.")]
NoWait = Annotated[bool, Option("--no-wait", help="Return at once, and leave the server to it.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set one key. May be repeated.")
]
