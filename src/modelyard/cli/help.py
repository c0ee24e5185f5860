"""The layout of `--help`: commands under headings, whole summaries, and examples."""

from typing import Any

from typer import Typer
from typer.core import TyperGroup

HEADINGS = {
    "Release a model": ("up", "release", "serve", "export"),
    "Inspect releases": ("list", "show", "logs", "launch-plan"),
    "Route traffic": ("promote", "rollback", "policy"),
    "Stop and restart releases": (
        "cancel",
        "stop-measuring",
        "retry",
        "deactivate",
        "redeploy",
        "teardown",
    ),
    "Run inference": ("chat", "classify", "batch", "worker"),
    "Test and compare": ("eval", "compare", "check", "regress", "schedule", "arena"),
    "Administer": ("keys", "doctor", "gc", "backup", "restore"),
}


class CommandGroup(TyperGroup):
    """A group whose help wraps a long summary, where Typer's would truncate it."""

    def sections(self) -> dict[str, tuple[str, ...]]:
        """Return the command names under each heading, in the order that help lists them."""
        return {"Commands": tuple(self.commands)}

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for heading, names in self.sections().items():
            with formatter.section(heading):
                formatter.write_dl([(n.ljust(width), summary(self.commands[n])) for n in names])


class RootGroup(CommandGroup):
    def sections(self) -> dict[str, tuple[str, ...]]:
        return dict(HEADINGS)


def summary(command: Any) -> str:
    """Return the first paragraph of the command's help."""
    return " ".join(command.help.partition("\n\n")[0].split())


def examples(*arguments: str) -> str:
    """Return an epilog that lists `modelyard` with each string of arguments."""
    # A paragraph that starts with \b is not rewrapped.
    return "\n".join(["\b", "Examples:", *(f"  modelyard {each}" for each in arguments)])


def command_group(help: str, epilog: str) -> Typer:
    return Typer(cls=CommandGroup, help=help, epilog=epilog, no_args_is_help=True)
