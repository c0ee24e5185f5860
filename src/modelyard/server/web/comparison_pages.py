"""The page that compares two releases."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from sqlalchemy.orm import Session

from modelyard.arena.tallies import votes_against
from modelyard.checks.eval.results import shown_case
from modelyard.checks.side_by_side import SideBySide
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.evals.pairs import PairedEval, find_paired_eval
from modelyard.pipeline import records
from modelyard.server.parameters import Anyone, Number, Server
from modelyard.server.web.actions import release_actions
from modelyard.server.web.rendering import page
from modelyard.server.web.verdicts import EvalChange, conclude

router = APIRouter(prefix="/ui")

_PAGE_SIZE = 25


@router.get("/compare")
async def compare(
    request: Request,
    services: Server,
    caller: Anyone,
    release: Annotated[list[str] | None, Query()] = None,
    tag: str = "",
    skip: Number = 0,
) -> Response:
    """The baseline is the live release if that is one of the two, and otherwise the older."""

    def read(session: Session) -> dict[str, Any]:
        rows = {row.id: row for row in (records.find(session, ref) for ref in (release or ())[:3])}
        if len(rows) != 2:
            message = "A comparison needs two different releases."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Select exactly two.")
        baseline, candidate = sorted(rows.values(), key=lambda row: (not row.is_primary, row.id))
        return {
            "pair": (records.to_release(baseline), records.to_release(candidate)),
            "paired": find_paired_eval(session, baseline, candidate),
            "votes": votes_against(session, candidate.id, baseline.id),
            "promote": release_actions(session, candidate, caller).get("promote"),
        }

    values = await services.database.read(read)
    pair, paired, change = values["pair"], values["paired"], None
    if paired:
        values |= await run_in_lane("comparison", _eval_section, paired, tag, skip)
        interval, improved, regressed, p_value, *_ = values["overall"].difference
        change = EvalChange(paired.file, interval, improved, regressed, p_value)
    conclusion = conclude(pair[0], pair[1], values["votes"], change)
    return page(request.scope, "compare", sides=SideBySide(*pair), conclusion=conclusion, **values)


def _eval_section(paired: PairedEval, tag: str, skip: int) -> dict[str, Any]:
    overall, slices = paired.summarize()
    if tag and tag not in slices:
        message = f"No case of {paired.file} has the tag {tag:.100}."
        raise ModelyardError(Code.NOT_FOUND, message, "Choose a tag on the comparison's page.")
    cases, end = paired.cases(tag), skip + _PAGE_SIZE
    return {
        "overall": overall,
        "slices": slices,
        "tag": tag,
        "cases": [shown_case(line) | {"tags": line.get("tags", [])} for line in cases[skip:end]],
        "next_skip": end if end < len(cases) else None,
    }
