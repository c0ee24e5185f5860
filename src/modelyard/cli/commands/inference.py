"""The `chat`, `classify` and `worker` commands."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated

from typer import Argument, Option, Typer

from modelyard.cli.commands.common import Json, Ref
from modelyard.cli.help import examples
from modelyard.cli.output import plain, print_error, print_json, tell
from modelyard.cli.render.tables import print_findings
from modelyard.core.errors import Code, ModelyardError

commands = Typer()


@commands.command(
    epilog=examples("chat support-bot", 'chat support-bot:v3 "Where is my order?" --max-tokens 100')
)
def chat(
    ref: Ref,
    message: Annotated[
        str | None, Argument(metavar="MESSAGE", help="Send this one message and exit.")
    ] = None,
    system: Annotated[str | None, Option(help="Start with this system message.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="Generate at most this many tokens for each reply.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Chat with a release in the terminal.

    Each line is one message. A completion model treats each line as a prompt to continue.
    """
    from modelyard.cli.chat_session import ChatSession
    from modelyard.cli.connection import Connection

    interactive = message is None and sys.stdin.isatty()
    stream = sys.stderr if as_json else sys.stdout
    with Connection() as connection:
        session = ChatSession(connection.client, ref, system, max_tokens)
        if interactive:
            tell(f"Chatting with {session.release}. Ctrl-C stops a reply, and Ctrl-D exits.")
        for text in _read_lines(interactive) if message is None else [message]:
            try:
                for delta in session.send(text):
                    print(plain(delta), end="", flush=True, file=stream)
            except (KeyboardInterrupt, ModelyardError) as error:
                if not interactive:
                    raise
                if isinstance(error, ModelyardError):
                    print_error(error)
            print(file=stream)
    if as_json:
        print_json({"release": session.release, "messages": session.messages})


def _read_lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (Importing it gives `input` line editing.)
    with suppress(EOFError):
        while True:
            if (line := input("> " if interactive else "")).strip():
                yield line


@commands.command(
    epilog=examples("classify resnet-50 cat.jpg dog.png", 'classify triage "Where is my card?"')
)
def classify(
    ref: Ref,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Give image files, or texts for a text model.")
    ],
    top: Annotated[int, Option(min=1, help="Show this many labels for each input.")] = 5,
    as_json: Json = False,
) -> None:
    """Classify images or texts with a release."""
    from modelyard.cli import classification

    classification.classify(ref, inputs, top, as_json)


@commands.command(epilog=examples("worker http://10.0.0.5:8470"))
def worker(
    url: Annotated[str, Argument(metavar="URL", help="Give the server's address.")],
    engine: Annotated[
        str,
        Option(
            metavar="E",
            help="Run generative models on this engine, such as llamacpp. "
            "With auto, an engine benchmark picks the fastest.",
        ),
    ] = "auto",
) -> None:
    """Process a server's batch requests on this machine.

    Set MODELYARD_API_KEY to a key with the worker role.
    """
    import asyncio

    from filelock import FileLock, Timeout

    from modelyard.batches.worker.loop import WorkerLoop
    from modelyard.client.discovery import home_key
    from modelyard.client.transport import Transport, checked_url
    from modelyard.core.settings import load_settings
    from modelyard.doctor.diagnose import diagnose_machine
    from modelyard.engines.registry import engines_for
    from modelyard.kinds.generative import GenerativeKind

    choices = ["auto", *engines_for(*GenerativeKind.formats)]
    if engine not in choices:
        message = f"There is no engine named {engine} for generative models."
        raise ModelyardError(Code.INVALID_REQUEST, message, f"Use one of: {', '.join(choices)}.")
    settings, url = load_settings(), checked_url(url)
    print_findings(findings := diagnose_machine(settings))
    # A broken engine is not fatal: the others still work, and a failed attempt reports the cause.
    for finding in findings:
        if finding.level == "problem" and finding.name in ("disk", "memory"):
            message = f"There is not enough {finding.name}."
            raise ModelyardError(Code.DOES_NOT_FIT, message, finding.remedy)
    transport = Transport(url, settings.api_key or home_key(settings, url))
    batch_worker = WorkerLoop(
        settings, transport, lambda text: tell(f"{datetime.now():%H:%M:%S}  {text}"), engine
    )
    try:
        with suppress(KeyboardInterrupt), FileLock(settings.home / "worker" / "lock", timeout=0):
            asyncio.run(batch_worker.run())
    except Timeout:
        message = f"{settings.home} already has a worker, which uses every core."
        hint = "To run a second one, set MODELYARD_HOME to another folder."
        raise ModelyardError(Code.CONFLICT, message, hint) from None
