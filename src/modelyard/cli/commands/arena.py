"""The `arena` commands."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from modelyard.cli.commands.common import Json, ModelName, call_and_print
from modelyard.cli.help import command_group, examples
from modelyard.cli.output import print_json, say, tell
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import writing
from modelyard.core.text import pluralize

if TYPE_CHECKING:
    from modelyard.client.api import Client
    from modelyard.schemas.arena import Forgotten, Screening

commands = command_group(
    "Rank releases by human votes, and export the preferences.",
    examples(
        "arena board support-bot",
        "arena rank votes.csv",
        "arena export support-bot -o pairs.jsonl",
    ),
)

OptionalModel = Annotated[
    str | None, Argument(metavar="MODEL", help="Name the model. The default is every model.")
]
Anchor = Annotated[
    str | None, Option(metavar="NAME", help="Fix the rating of this release or model at 1000.")
]


@commands.command()
def board(model: OptionalModel = None, anchor: Anchor = None, as_json: Json = False) -> None:
    """Show the leaderboard, with ratings, trials and feedback."""
    from modelyard.cli.render.arena import print_boards

    def call(client: "Client") -> dict[str, Any]:
        names = [model] if model else [each.name for each in client.models()]
        anchors = {name: anchor for name in names if model or f"{anchor}".startswith(f"{name}:")}
        if anchor and not anchors:
            message = f"The anchor {anchor:.100} is not a release of any model."
            raise ModelyardError(Code.NOT_FOUND, message, "Name it as model:v3.")
        return {"boards": [client.arena.board(name, anchor=anchors.get(name)) for name in names]}

    call_and_print(call, lambda result: print_boards(result["boards"]), as_json)


@commands.command()
def rank(
    file: Annotated[Path, Argument(metavar="VOTES", help="Give a CSV or JSON Lines file.")],
    anchor: Anchor = None,
    as_json: Json = False,
) -> None:
    """Compute ratings from a file of votes, without a server."""
    from modelyard.arena import ratings
    from modelyard.arena.vote_files import read_votes
    from modelyard.cli.render.arena import print_ratings

    votes = read_votes(file)
    ranked = ratings.rank(votes.tallies, anchor)
    for warning in votes.warnings:
        tell(warning)
    if as_json:
        print_json({"ratings": ranked})
    else:
        print_ratings(ranked)


@commands.command()
def screen(
    model: ModelName,
    reward: Annotated[
        str, Option(metavar="REF", help="Use this `rerank` release as the reward model.")
    ],
    conversations: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Use the prompts or chats in this file instead of those from past battles.",
        ),
    ] = None,
    count: Annotated[int, Option(metavar="N", help="Use at most N conversations.")] = 100,
    max_tokens: Annotated[
        int, Option(metavar="N", help="Generate at most N tokens for each reply.")
    ] = 256,
    as_json: Json = False,
) -> None:
    """Score a model's releases with a reward model.

    The scores decide which releases are put to a human vote first.
    """
    from modelyard.cli.render.arena import print_screening
    from modelyard.cli.render.progress import progress_bar
    from modelyard.client.prompt_files import read_prompts

    prompts = read_prompts(conversations) if conversations else None

    def call(client: "Client") -> "Screening":
        with progress_bar("screen") as progress:
            options = {"conversations": prompts, "limit": count, "max_tokens": max_tokens}
            screening = client.arena.screen(
                model, reward, lambda update: progress(update.progress, update.note), **options
            )
        if screening.error:
            raise screening.error.as_error()
        return screening

    call_and_print(call, print_screening, as_json)


@commands.command()
def export(
    model: OptionalModel = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FILE", help="Write to this file instead of standard output."
        ),
    ] = None,
    what: Annotated[
        Literal["pairs", "sft", "eval", "votes", "feedback"],
        Option(
            help="Export JSON Lines of pairs for DPO, of liked replies for supervised training, or "
            "of eval cases from disliked replies; or export votes or feedback as CSV."
        ),
    ] = "pairs",
    since: Annotated[
        datetime | None, Option(metavar="DATE", help="Export only data from this local time on.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Export training data, eval cases, votes or feedback."""
    from modelyard.arena import exports

    if as_json and not output:
        message = "--json and the export cannot both use standard output."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Add --output FILE.")

    def write(client: "Client") -> dict[str, int]:
        with writing(output) if output else nullcontext(sys.stdout) as file:
            if output and what in ("votes", "feedback"):
                file.write("\ufeff")  # The byte order mark tells Excel that the CSV is UTF-8.
            arena = client.arena
            writers: dict[str, tuple[Any, Iterator[Any]]] = {
                "pairs": (exports.write_pairs, arena.votes(model)),
                "sft": (exports.write_liked, arena.captures(model, thumb="up", since=since)),
                "eval": (exports.write_eval, arena.captures(model, thumb="down", since=since)),
                "votes": (exports.write_votes, arena.votes(model)),
                "feedback": (exports.write_feedback, arena.remarks(model)),
            }
            writer, records = writers[what]
            recent = (each for each in records if not since or each.at >= since.astimezone())
            return {"records": writer(recent, file)}

    call_and_print(
        write, lambda result: tell(f"Wrote {pluralize(result['records'], 'record')}."), as_json
    )


@commands.command()
def forget(
    model: OptionalModel = None,
    battle: Annotated[
        str | None, Option(metavar="ID", help="Delete only this battle's conversation.")
    ] = None,
    user: Annotated[
        str | None, Option("--user", metavar="USER", help="Delete only this user's data.")
    ] = None,
    before: Annotated[
        datetime | None, Option(metavar="DATE", help="Delete only data older than this date.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Delete stored conversations and comments, and keep their votes."""

    def render(deleted: "Forgotten") -> None:
        comments = pluralize(deleted.comments, "comment")
        say(f"Deleted {pluralize(deleted.conversations, 'conversation')} and {comments}.")

    call_and_print(
        lambda client: client.arena.forget(model, battle=battle, user=user, before=before),
        render,
        as_json,
    )
