"""The form that submits a release, empty or filled in with an earlier release's spec."""

from typing import Any

import tomli_w
from fastapi import APIRouter, Request, Response
from starlette.datastructures import UploadFile

from modelyard.client.eval_files import read_eval_file
from modelyard.core.errors import ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.core.text import toml_table
from modelyard.core.validation import assignments, dotted, merged, parse
from modelyard.pipeline import records
from modelyard.pipeline.services import Services
from modelyard.pipeline.submission import submit
from modelyard.schemas.checkpoint import File
from modelyard.schemas.quant import AUTO, ENCODER_QUANTS, QUANTS
from modelyard.schemas.release import MAX_BODY_BYTES, Submission
from modelyard.schemas.spec import Spec
from modelyard.server.parameters import Anyone, Server
from modelyard.server.web.rendering import page, redirect
from modelyard.server.web.uploaded_files import read_upload
from modelyard.storage import eval_files
from modelyard.storage.tables.base import now
from modelyard.storage.tables.releases import ReleaseRow

router = APIRouter(prefix="/ui/new")

Table = dict[str, Any]

_EVAL_KEY = "checks.eval.file"
_FIELDS = (
    *("source", "name", "quant", "note", "base", "original"),
    *("checks.fidelity.max_kl", "checks.stress.max_latency", _EVAL_KEY),
)


@router.get("")
async def show_form(request: Request, services: Server, name: str = "", like: str = "") -> Response:
    form = {"name": name}
    if row := await _find(services, like):
        table, _ = _split_spec(row)
        fields = {key: _pop(table, key) for key in _FIELDS} | {"name": row.model}
        form = {key: str(value) for key, value in fields.items() if value is not None}
        form |= {"like": row.ref, "more": tomli_w.dumps(table, multiline_strings=True)}
    return await _form_page(request, services, form)


@router.post("")
async def submit_release(request: Request, services: Server, caller: Anyone) -> Response:
    began = now()
    async with request.form(max_part_size=MAX_BODY_BYTES) as sent:
        form = {key: value.strip() for key, value in sent.items() if isinstance(value, str)}
        try:
            if isinstance(file := sent.get("eval"), UploadFile) and file.filename:
                form[_EVAL_KEY], notices = await _store_eval_file(services, file)
                if notices:  # Submitting again accepts them.
                    return await _form_page(request, services, form, notices=notices)
            like = await _find(services, form.get("like", ""))
            releases = await submit(services, _submission(form, like), caller)
        except ModelyardError as error:
            return await _form_page(request, services, form, error)
    path = f"models/{releases[0].model}" if len(releases) > 1 else f"releases/{releases[0].id}"
    is_new = any(release.created_at >= began for release in releases)
    return redirect(f"/ui/{path}" if is_new else f"/ui/{path}?existing=true")


def _submission(form: dict[str, str], like: ReleaseRow | None) -> Submission:
    """An earlier release supplies the files that were uploaded for it, and its keys with nulls."""
    fields = assignments(Spec, [f"{key}={form[key]}" for key in _FIELDS if form.get(key)])
    table = merged(_split_spec(like)[1], toml_table(form.get("more", ""), "The spec"))
    return Submission(spec=parse(Spec, merged(table, fields)), uploads=_uploads_of(like))


def _uploads_of(row: ReleaseRow | None) -> dict[str, list[File]]:
    parts = row.inputs.parts if row else []
    return {part.location: part.files for part in parts if part.origin == "upload"}


async def _store_eval_file(services: Services, upload: UploadFile) -> tuple[str, list[str]]:
    arguments = upload.file, upload.filename or "", read_eval_file
    file, notices = await run_in_lane("body", read_upload, *arguments)
    return (await services.database.write(lambda s: eval_files.save(s, file))).file, notices


async def _find(services: Services, ref: str) -> ReleaseRow | None:
    return await services.database.read(lambda s: records.find(s, ref)) if ref else None


def _split_spec(row: ReleaseRow | None) -> tuple[Table, Table]:
    """Leave out the sweep, since the release's own swept values are among its other keys."""
    spec = row.spec.model_dump(mode="json", exclude_defaults=True, exclude={"sweep"}) if row else {}
    return _split(spec)


def _split(table: Table) -> tuple[Table, Table]:
    """Return the keys that TOML can express, and the rest."""
    plain: Table = {}
    rest: Table = {}
    for key, value in table.items():
        if _is_toml(value):
            plain[key] = value
        elif isinstance(value, dict):
            plain[key], rest[key] = _split(value)
        else:
            rest[key] = value
    return plain, rest


def _pop(table: Table, key: str) -> Any:
    *parents, last = key.split(".")
    for name in parents:
        table = table.get(name, {})
    return table.pop(last, None)


def _is_toml(value: Any) -> bool:
    """Return False if the value contains a null, which TOML cannot express."""
    try:
        return bool(tomli_w.dumps({"value": value}))
    except TypeError:
        return False


async def _form_page(
    request: Request,
    services: Services,
    form: dict[str, str],
    error: ModelyardError | None = None,
    notices: list[str] | None = None,
) -> Response:
    like = await _find(services, form.get("like", ""))
    return page(
        request.scope,
        "new",
        error.http_status if error else 200,
        form=form,
        error=error,
        notices=notices,
        earlier_error=like and like.error,
        uploaded=list(_uploads_of(like)),
        kept_keys=list(dotted(_split_spec(like)[1])),
        quants=dict.fromkeys([AUTO, *QUANTS, *ENCODER_QUANTS]),
    )
