"""The work of the commands that run the pipeline or the server. It is slow to import."""

import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import typer

from modelyard.cli.connection import Connection, require_persistent_server
from modelyard.cli.output import print_error, print_json, say, tell
from modelyard.cli.render.ci_reports import outcome_of, writing_reports
from modelyard.cli.render.progress import follow, progress_bar
from modelyard.cli.render.report import print_report
from modelyard.cli.render.snippets import example_calls
from modelyard.client.api import Client
from modelyard.client.discovery import running_server
from modelyard.client.specs import load_spec
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import writing
from modelyard.core.settings import Settings, load_settings
from modelyard.core.validation import assignments, merged, nested
from modelyard.schemas.quant import AUTO
from modelyard.schemas.release import Release, Sweep
from modelyard.schemas.spec import Spec
from modelyard.schemas.status import ACTIVE
from modelyard.schemas.tasks import ROUTES


class Outputs(NamedTuple):
    """The report files that a command was asked to write."""

    cases: Path | None = None
    markdown: Path | None = None
    junit: Path | None = None


_NO_OUTPUTS = Outputs()


def build_spec(flags: dict[str, Any], pairs: list[str] | None, file: Path | None) -> Spec:
    """Merge the spec's sources: `--set` pairs override flags, which override the file."""
    return load_spec(merged(nested(flags), assignments(Spec, pairs or [])), file)


def serve(host: str, port: int | None) -> None:
    from modelyard.server.process import Server

    settings = load_settings()
    _log_to_standard_error(settings.log_level)
    with suppress(KeyboardInterrupt), Server(settings, host, port) as server:
        tell(f"Serving at {server.url}, from {settings.home}. Ctrl-C stops it.")
        tell("Run `modelyard keys link` for a sign-in link to the web interface.")
        if not settings.api_key:
            tell(f"The admin key is in {settings.key_file}.")
        server.wait()


def up(spec: Spec, host: str, port: int | None, *, yes: bool, as_json: bool) -> None:
    from modelyard.server.process import Server

    if spec.check_only:
        message = "`up` keeps serving a release, so it cannot take check_only."
        raise ModelyardError(Code.INVALID_SPEC, message, "Use `modelyard release`.")
    settings = load_settings().model_copy(update={"url": None})
    if (other := running_server(settings)) and not other.temporary:
        _release_and_show_examples(settings, spec, yes, as_json)
        return tell(f"The server that was already running at {other.url} is serving it.")
    _log_to_standard_error("warning")  # The progress bars show the rest.
    with Server(settings, host, port, key_file=True) as server:
        _release_and_show_examples(settings, spec, yes, as_json)
        tell(f"Serving at {server.url}. Ctrl-C stops it.")
        with suppress(KeyboardInterrupt):
            server.wait()
    return None


def release(
    spec: Spec, outputs: Outputs, *, yes: bool, wait: bool, ensure_live: bool, as_json: bool
) -> None:
    conflicts = {
        "--no-wait cannot be used with a report file.": not wait and any(outputs),
        "--ensure-live cannot be used with --no-wait.": ensure_live and not wait,
        "--ensure-live cannot be used with --check-only.": ensure_live and spec.check_only,
        "--ensure-live cannot be used with a sweep.": ensure_live and spec.sweep,
        "--cases cannot be used with a sweep.": outputs.cases and spec.sweep,
    }
    if conflict := next((text for text, holds in conflicts.items() if holds), None):
        raise ModelyardError(Code.INVALID_REQUEST, conflict, "Leave one of them out.")
    start, as_sweep = partial(_submit, spec=spec, yes=yes), bool(spec.sweep)
    run_pipeline(
        start, outputs, wait=wait, ensure_live=ensure_live, as_json=as_json, as_sweep=as_sweep
    )


def run_pipeline(
    start: Callable[[Client], list[Release]],
    outputs: Outputs = _NO_OUTPUTS,
    *,
    wait: bool,
    as_json: bool,
    ensure_live: bool = False,
    as_sweep: bool = False,
) -> None:
    """Start releases with `start`, follow them if `wait` is set, and report the result."""
    if not wait:
        require_persistent_server("--no-wait")
    with Connection() as connection:
        with (
            writing_reports(outputs.markdown, outputs.junit) as outcomes,
            writing(outputs.cases) if outputs.cases else nullcontext() as cases_file,
        ):
            releases = [follow(connection, r) if wait else r for r in connection.call(start)]
            errors = list(map(_error_of, releases))
            if ensure_live and not errors[0]:
                releases[0], errors[0] = _make_live(connection.client, releases[0])
            outcomes += (outcome_of(r, str(e or "")) for r, e in zip(releases, errors, strict=True))
            if cases_file and (found := releases[0].checks.get("eval")) and found.metrics:
                cases_file.write(connection.client.evals.cases(found))
            elif cases_file:
                tell(f"warning: No eval was scored, so {outputs.cases} is empty.")
        _report_or_exit(releases, errors, as_json, as_sweep)
        if releases[0].passed_check_only:
            return
        if wait and not as_sweep:
            _say_what_is_live(connection.client, releases[0])
        if connection.temporary:
            tell("\nNothing is serving now, because no server was running. Run `modelyard serve`.")
        elif (first := releases[0]).live and first.task and not as_json:
            path = ROUTES[first.task].format(model=first.model)
            say(f"\nCall {first.model} at {connection.client.url}{path}.")


def _say_what_is_live(client: Client, release: Release) -> None:
    if not release.live:
        live = client.model(release.model).live
        other = f"{live[0]} is still live" if live else f"{release.model} has no live release"
        tell(f"\n{release.id} is not live: {other}. `modelyard promote {release.id}` changes that.")


def _make_live(client: Client, release: Release) -> tuple[Release, ModelyardError | None]:
    try:
        release = client.ensure_live(release.id)
    except ModelyardError as error:
        return release, error
    return release, _error_of(release)


def _error_of(release: Release) -> ModelyardError | None:
    if release.status in ACTIVE or release.passed_check_only:
        return None
    if release.error:
        return release.error.as_error()
    by = release.history[-1].by
    return ModelyardError(Code.CANCELLED, f"{release.id} is {release.status}, by {by}.")


def _release_and_show_examples(settings: Settings, spec: Spec, yes: bool, as_json: bool) -> None:
    with Connection(settings) as connection:
        # Checks that have no limit run after promotion, and a person need not wait for them.
        until = None if as_json else "promote"
        releases = [follow(connection, r, until) for r in _submit(connection.client, spec, yes)]
        _report_or_exit(releases, list(map(_error_of, releases)), as_json, bool(spec.sweep))
        if not spec.sweep:
            _say_what_is_live(connection.client, releases[0])
        if not (last := releases[-1]).finished:
            say(f"\nChecks with no limit are still running. See `modelyard show {last.id}`.")
        snippets = example_calls(releases[0], connection.client.url, settings)
        link = connection.client.sign_in_link()
    write = tell if as_json else say
    write("\n\n".join(["\nCall it in another terminal:", *snippets]) + "\n")
    write(f"Or open it in a browser. This sign-in link works once:\n{link.url}\n")


def _submit(client: Client, spec: Spec, yes: bool) -> list[Release]:
    def submit() -> list[Release]:
        with progress_bar("upload") as progress:
            if spec.sweep:
                releases = client.sweep(spec, wait=False, on_upload=progress)
            else:
                releases = [client.release(spec, wait=False, on_upload=progress)]
        for warning in releases[0].source_warnings:
            tell(f"warning: {warning}")
        return releases

    if yes and spec.quant == AUTO and spec.calibration.method == "none":  # It tries K-quants.
        client.install_llama_quantize()
    try:
        return submit()
    except ModelyardError as error:
        if not error.is_a(Code.TOOL_MISSING) or not (yes or _confirm_install(error)):
            raise
    tell("Installing llama.cpp from conda-forge into the home.")
    client.install_llama_quantize()
    return submit()


def _confirm_install(error: ModelyardError) -> bool:
    question = f"{error.message} Install it from conda-forge into the home?"
    return sys.stdin.isatty() and typer.confirm(question, err=True)


def _report_or_exit(
    releases: list[Release], errors: list[ModelyardError | None], as_json: bool, as_sweep: bool
) -> None:
    """Print the reports. If a release did not succeed, exit with the first such error's status."""
    if as_json:
        print_json(Sweep(releases=releases) if as_sweep else releases[0])
    else:
        for each in releases:
            print_report(each)
            if as_sweep:
                say()
    if error := next(filter(None, errors), None):
        print_error(error)
        raise typer.Exit(error.exit_status)


def _log_to_standard_error(level: str) -> None:
    """Other libraries' messages are logged only from the level `warning` up."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("modelyard").setLevel(level.upper())
