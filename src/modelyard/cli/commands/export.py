"""The `export` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from modelyard.cli.commands.common import Json, Ref
from modelyard.cli.help import examples
from modelyard.cli.output import print_json, print_rows, say, tell
from modelyard.core.text import format_bytes

commands = Typer()


@commands.command(epilog=examples("export support-bot out", "export support-bot:v3 out --force"))
def export(
    ref: Ref,
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Write the files to this folder.")],
    force: Annotated[
        bool, Option("--force", help="Overwrite files that have other content.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a release to a folder, for other programs to run.

    The folder gets a model card with the evidence, and a GGUF file gets a Modelfile for Ollama.
    Run the same command again to resume an interrupted export.
    """
    from modelyard.cli.connection import Connection
    from modelyard.cli.render.progress import progress_bar

    with Connection() as connection, progress_bar("export") as progress:
        exported = connection.persist(
            lambda client: client.export(ref, folder, force=force, on_progress=progress)
        )
    if as_json:
        print_json(exported)
        return
    say(f"Exported {exported.release} to {folder}. Its README.md says how to run it.")
    print_rows((f"  {file.name}", format_bytes(file.bytes)) for file in exported.files)
    for warning in exported.warnings:
        tell(f"Warning: {warning}")
