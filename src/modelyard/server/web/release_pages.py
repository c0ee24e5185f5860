"""A release's page. Each button does the same as its API route."""

from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response
from sqlalchemy.orm import Session

from modelyard.arena.tallies import votes_against
from modelyard.client.example_calls import curl_call, python_call
from modelyard.core.errors import Code, ModelyardError
from modelyard.pipeline import consequences, lifecycle, records
from modelyard.schemas.release import Release
from modelyard.server.parameters import Anyone, Server
from modelyard.server.web.actions import release_actions, require_as_shown
from modelyard.server.web.rendering import page, redirect
from modelyard.server.web.verdicts import conclude
from modelyard.storage import logs
from modelyard.storage.tables.releases import ReleaseRow

router = APIRouter(prefix="/ui/releases")

_MAX_LOG_LINES = 500


@router.get("/{ref}")
async def show_release(
    ref: str, request: Request, services: Server, caller: Anyone, existing: bool = False
) -> Response:
    def read(session: Session) -> dict[str, Any]:
        release = records.to_release(row := records.find(session, ref))
        live = next(iter(records.live_releases(session, row.model)), None)
        baseline = consequences.previously_live(session, row.model) if live is row else live
        return {
            "release": release,
            "cleared": row.cleared,
            "live": live and live.ref,
            "actions": release_actions(session, row, caller),
            "calls": _example_calls(release, request) if row.cleared else [],
            "log": logs.newest(session, row.id, _MAX_LOG_LINES),
            **_comparison(session, baseline, row, release),
        }

    return page(request.scope, "release", existing=existing, **await services.database.read(read))


@router.post("/{ref}/{action}")
async def apply_action(
    ref: str,
    action: str,
    services: Server,
    caller: Anyone,
    share: Annotated[int, Form(ge=0, le=100)] = 100,
    consequence: Annotated[str | None, Form()] = None,
) -> Response:
    def change(session: Session) -> str:
        row = records.find(session, ref)
        require_as_shown(release_actions(session, row, caller).get(action), consequence)
        if action in ("promote", "end-canary"):
            lifecycle.promote_manually(session, row, caller, share if action == "promote" else 0)
        elif action in lifecycle.ACTIONS:
            lifecycle.apply_action(session, row, action, caller, force=False)
        else:
            raise ModelyardError(
                Code.NOT_FOUND, "There is no such action.", "Use a button on the release's page."
            )
        return row.ref

    return redirect(f"/ui/releases/{await services.database.write(change)}")


def _comparison(
    session: Session, baseline: ReleaseRow | None, row: ReleaseRow, release: Release
) -> dict[str, Any]:
    if not (baseline and release.checks):
        return {"baseline": None}
    votes = votes_against(session, row.id, baseline.id)
    conclusion = conclude(records.to_release(baseline), release, votes)
    return {"baseline": baseline.ref, "conclusion": conclusion}


def _example_calls(release: Release, request: Request) -> list[str]:
    scheme = request.headers.get("x-forwarded-proto", request.url.scheme)
    url = f"{scheme}://{request.url.netloc}"
    return list(
        filter(None, (curl_call(release, url, "$MODELYARD_API_KEY"), python_call(release, url)))
    )
