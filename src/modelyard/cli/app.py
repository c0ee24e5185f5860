"""The root command. `help.HEADINGS` says where `--help` lists each subcommand."""

from typing import Annotated

import typer

from modelyard.cli.commands import (
    admin,
    arena,
    batch,
    checks,
    evals,
    export,
    inference,
    keys,
    lifecycle,
    release,
    schedule,
    status,
)
from modelyard.cli.help import RootGroup, examples

EXIT_STATUSES = (
    "The exit status is 0 on success, 1 if the model failed a check, 2 if the input is invalid, "
    "3 if the machine or a service failed, and 4 if a suite's case timed out."
)
_EXAMPLES = examples(
    "up HuggingFaceTB/SmolLM2-135M-Instruct",
    "release ./checkpoint --name support-bot --max-latency 2",
    'chat support-bot "Where is my order?"',
    "rollback support-bot",
)

app = typer.Typer(
    cls=RootGroup,
    help="Quantize a model, verify it against its source checkpoint, and serve it if it passes "
    "its checks.",
    epilog=f"{_EXAMPLES}\n\nRun `modelyard COMMAND --help` for a command's options.\n\n"
    f"{EXIT_STATUSES}",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(requested: bool) -> None:
    if requested:
        from importlib import metadata

        print(metadata.version("modelyard"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version)
    ] = False,
) -> None:
    pass


for _module in (release, status, lifecycle, inference, evals, checks, export, admin):
    app.add_typer(_module.commands)
app.add_typer(batch.commands, name="batch")
app.add_typer(schedule.commands, name="schedule")
app.add_typer(arena.commands, name="arena")
app.add_typer(keys.commands, name="keys")
