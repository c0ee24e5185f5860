"""The Python client, `modelyard.Client`."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from modelyard.client.arena import ArenaClient
from modelyard.client.batches import BatchClient
from modelyard.client.discovery import home_key, read_server_address, running_server
from modelyard.client.evals import EvalClient
from modelyard.client.exports import export_release
from modelyard.client.folders import locate
from modelyard.client.inference import InferenceClient
from modelyard.client.regression import RegressionClient
from modelyard.client.specs import SOURCE_KEYS, load_spec, resolve_eval_paths
from modelyard.client.transport import Transport, checked_url, part
from modelyard.client.uploads import upload
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.names import Ref
from modelyard.core.progress import Progress, ignore_progress
from modelyard.core.settings import load_settings
from modelyard.core.validation import merged, parse
from modelyard.schemas.export import Export
from modelyard.schemas.keys import Key, NewKey, SignInLink
from modelyard.schemas.launch import LaunchPlan
from modelyard.schemas.release import (
    Collected,
    LogLine,
    Model,
    Release,
    ServerInfo,
    Submission,
    Sweep,
)
from modelyard.schemas.spec import Spec

_POLL_SECONDS = 0.2
_PAGE_SIZE = 100


class Client:
    """A client that manages releases on one server. Every failure raises `ModelyardError`.

    `url` and `api_key` default to MODELYARD_URL and MODELYARD_API_KEY, and then to the server
    that is running in this machine's home. A `ref` is `model:v3`, or `model` for its live release.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        settings = load_settings()
        if not (url := url or settings.url):
            if not (server := running_server(settings)):
                raise ModelyardError(
                    Code.UNREACHABLE,
                    f"No server is running in {settings.home}.",
                    "Start one with `modelyard serve`, or set MODELYARD_URL.",
                )
            url = server.url
        url = checked_url(url)
        self._transport = Transport(url, api_key or settings.api_key or home_key(settings, url))
        self._call = self._transport.call
        self.arena, self.batches = ArenaClient(self._transport), BatchClient(self._transport)
        self.regression, self.evals = RegressionClient(self._transport), EvalClient(self._transport)
        self.inference = InferenceClient(self._transport)

    @property
    def url(self) -> str:
        """Return the server's URL. Append `/v1` to get an OpenAI client's base URL."""
        return self._transport.url

    @property
    def api_key(self) -> str | None:
        return self._transport.key

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def server(self) -> ServerInfo:
        return self._call(ServerInfo, "GET", "/api/server")

    def release(
        self,
        source: Spec | str | os.PathLike[str],
        *,
        wait: bool = True,
        on_upload: Progress = ignore_progress,
        **keys: Any,
    ) -> Release:
        """Release a checkpoint. `keys` are spec keys, such as `quant="q5_0"`.

        A failed release is returned with its `error` set; a rejected submission raises.
        """
        body = self._prepare_submission(source, keys, on_upload)
        release = self._call(Release, "POST", "/api/releases", json=body)
        return self.wait(release.id) if wait else release

    def sweep(
        self,
        source: Spec | str | os.PathLike[str],
        *,
        wait: bool = True,
        on_upload: Progress = ignore_progress,
        **keys: Any,
    ) -> list[Release]:
        """Create one release for each value in `sweep={"generation.temperature": [0.7, 1.0]}`."""
        body = self._prepare_submission(source, keys, on_upload)
        releases = self._call(Sweep, "POST", "/api/sweeps", json=body).releases
        return [self.wait(release.id) for release in releases] if wait else releases

    def wait(
        self,
        ref: str,
        on_change: Callable[[Release], object] | None = None,
        *,
        until: str | None = None,
    ) -> Release:
        """Wait until the release has no stage left to run, or the stage `until` has finished."""
        previous = None
        while True:
            release = self.show(previous.id if previous else ref)
            if on_change and release != previous:
                on_change(release)
            finished_stages = [stage.name for stage in release.stages if stage.status.finished]
            if release.finished or until in finished_stages:
                return release
            previous = release
            time.sleep(_POLL_SECONDS)

    def releases(self, model: str | None = None, status: str | None = None) -> Iterator[Release]:
        """Iterate over releases, newest first."""
        query = {"model": model, "status": status, "limit": _PAGE_SIZE}
        while page := self._call(list[Release], "GET", "/api/releases", params=query):
            yield from page
            query["after"] = page[-1].id

    def show(self, ref: str) -> Release:
        return self._call(Release, "GET", _route(ref))

    def report(self, ref: str) -> str:
        """Return the release's report as one HTML document."""
        return self._call(bytes, "GET", f"{_route(ref)}/report").decode()

    def logs(self, ref: str, after: int = 0) -> list[LogLine]:
        """Return the log lines whose `id` is greater than `after`."""
        return self._call(list[LogLine], "GET", f"{_route(ref)}/logs", params={"after": after})

    def launch_plan(self, ref: str, target: str | None = None) -> LaunchPlan:
        return self._call(
            LaunchPlan, "GET", f"{_route(ref)}/launch-plan", params={"target": target}
        )

    def export(
        self,
        ref: str,
        folder: str | os.PathLike[str],
        *,
        force: bool = False,
        on_progress: Progress = ignore_progress,
    ) -> Export:
        """Write a release that has passed its checks to a folder, or resume doing so.

        Without `force`, raise `conflict` if a file would replace one with other content.
        """
        return export_release(self._transport, ref, Path(folder), on_progress, force=force)

    def cancel(self, ref: str, *, force: bool = False) -> Release:
        return self._call(Release, "POST", f"{_route(ref)}/cancel", params={"force": force})

    def stop_measuring(self, ref: str) -> Release:
        """Skip the measurements that follow promotion. The release goes on serving."""
        return self._call(Release, "POST", f"{_route(ref)}/stop-measuring")

    def retry(self, ref: str) -> Release:
        """Resume a release from its failed stage. Call `wait` to wait for the result."""
        return self._call(Release, "POST", f"{_route(ref)}/retry")

    def deactivate(self, ref: str, *, force: bool = False) -> Release:
        return self._call(Release, "POST", f"{_route(ref)}/deactivate", params={"force": force})

    def redeploy(self, ref: str) -> Release:
        """Redeploy an inactive release through its checks. Call `wait` to wait for the result."""
        return self._call(Release, "POST", f"{_route(ref)}/redeploy")

    def teardown(self, ref: str, *, force: bool = False) -> Release:
        return self._call(Release, "POST", f"{_route(ref)}/teardown", params={"force": force})

    def promote(self, ref: str, *, share: int = 100) -> Release:
        """Send the model's traffic to this release.

        A `share` under 100 makes it a canary for that percentage of traffic; 0 ends the canary.
        """
        return self._call(Release, "POST", f"{_route(ref)}/promote", params={"share": share})

    def ensure_live(self, ref: str) -> Release:
        """Make a release that has passed its checks live, if the policy and the key allow it.

        If another release has gone live since it was compared, it is compared again first. It is
        returned with its `error` set if it then fails.
        """
        release = self.wait(ref)
        while not (release.live and not release.canary):
            release = self._call(Release, "POST", f"{_route(release.id)}/ensure-live")
            if not release.finished and (release := self.wait(release.id)).error:
                break
        return release

    def rollback(self, model: str, *, expected: str | None = None) -> Release:
        """End the model's canary, or else go back to its previous live release.

        With `expected`, raise `conflict` unless that is the release that would lose its traffic.
        """
        path = f"/api/models/{part(model)}/rollback"
        return self._call(Release, "POST", path, params={"expected": expected})

    def models(self) -> list[Model]:
        """Return every model, sorted by name."""
        models: list[Model] = []
        query: dict[str, Any] = {"limit": 1000}
        while page := self._call(list[Model], "GET", "/api/models", params=query):
            models += page
            query["after"] = page[-1].name
        return models

    def model(self, name: str) -> Model:
        return self._call(Model, "GET", f"/api/models/{part(name)}")

    def set_policy(self, model: str, /, **keys: Any) -> Model:
        """Update the given policy keys. A value of None resets a key to its default."""
        if isinstance(checks := keys.get("checks"), dict) and isinstance(checks.get("eval"), dict):
            table = resolve_eval_paths(checks["eval"], Path.cwd())
            if isinstance(table.get("file"), str):
                table["file"] = self.evals.upload(table["file"])
            keys["checks"] = checks | {"eval": table}
        return self._call(Model, "PATCH", f"/api/models/{part(model)}/policy", json=keys)

    def gc(self, *, dry_run: bool = False) -> Collected:
        return self._call(Collected, "POST", "/api/gc", params={"dry_run": dry_run})

    def install_llama_quantize(self) -> None:
        """Have the server install llama-quantize (for K-quants) from conda-forge if absent."""
        self._call(type(None), "PUT", "/api/tools/llama-quantize")

    def create_key(
        self,
        name: str,
        role: str = "inference",
        *,
        models: list[str] | None = None,
        requests_per_minute: int | None = None,
    ) -> NewKey:
        body = {
            "name": name,
            "role": role,
            "models": models,
            "requests_per_minute": requests_per_minute,
        }
        return self._call(NewKey, "POST", "/api/keys", json=body)

    def list_keys(self) -> list[Key]:
        return self._call(list[Key], "GET", "/api/keys")

    def revoke_key(self, name: str) -> Key:
        return self._call(Key, "DELETE", f"/api/keys/{part(name)}")

    def sign_in_link(self, key: str | None = None) -> SignInLink:
        """Create a single-use browser sign-in link for the named key, or for this client's key."""
        return self._call(SignInLink, "POST", "/api/sign-in-links", params={"key": key})

    def _prepare_submission(
        self, source: Spec | str | os.PathLike[str], keys: dict[str, Any], on_upload: Progress
    ) -> dict[str, Any]:
        if isinstance(source, Spec):
            source_keys = source.model_dump(exclude_defaults=True)
        else:
            source_keys = {"source": source if isinstance(source, str) else Path(source)}
        spec = load_spec(merged(source_keys, keys))
        if file := spec.checks.eval.file:
            stored = {"checks": {"eval": {"file": self.evals.upload(file)}}}
            spec = parse(Spec, merged(spec.model_dump(exclude_defaults=True), stored))
        sources = (getattr(spec, key) for key in SOURCE_KEYS)
        local_paths = [name for name in sources if name and Path(name).is_absolute()]
        uploads = {
            name: upload(self._transport, locate(Path(name), spec.quant), on_upload)
            for name in (local_paths if local_paths and not self._shares_filesystem() else ())
        }
        return Submission(spec=spec, uploads=uploads).model_dump(mode="json", exclude_defaults=True)

    def _shares_filesystem(self) -> bool:
        info = self.server()
        address = read_server_address(Path(info.address_file)) if info.address_file else None
        return bool(address and address.instance == info.instance)


def _route(ref: str) -> str:
    return f"/api/releases/{Ref.parse(ref)}"
