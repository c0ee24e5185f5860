"""Template rendering. Every value is escaped, with a Content Security Policy as a backstop."""

import re
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Scope

from modelyard.checks.report import ReleaseReport
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_bytes, pluralize
from modelyard.core.validation import dotted
from modelyard.schemas.engine_benchmark import engine_label
from modelyard.schemas.release import Release
from modelyard.schemas.spec import Spec, describe_variation
from modelyard.server.web import advice, charts, specs, words

STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {
        "report_of": ReleaseReport,
        "engine_label": engine_label,
        "charts": charts,
        "specs": specs,
        "words": words,
        "advice": advice,
    }
    templates.filters |= {
        "size": format_bytes,
        "layout": charts.layout,
        "dotted": dotted,
        "with_code": _with_code,
        "from_epoch": lambda seconds: datetime.fromtimestamp(seconds, UTC),
        "percent": lambda share: 100 * share,
        "pluralize": pluralize,
        "format_number": charts.format_number,
        "variation": lambda release: describe_variation(Spec.model_validate(release.spec)),
    }
    return templates


def _with_code(text: str) -> Markup:
    """Escape a message, and turn its backtick-quoted spans into code elements."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def page(scope: Scope, name: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    template = _templates().get_template(f"{name}.html")
    html = template.render(user=scope.get("user"), path=scope["path"], **values)
    return HTMLResponse(html.encode(errors="replace"), status, _HEADERS)


def redirect(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303)


def error_page(error: ModelyardError, scope: Scope, status: int) -> Response:
    if error.is_a(Code.UNAUTHORIZED):
        query = scope["query_string"].decode("latin-1")
        url = f"{scope['path']}?{query}" if query else scope["path"]
        return redirect(f"/ui/sign-in?next={quote(url if scope['method'] == 'GET' else '/')}")
    return page(scope, "error", status, error=advice.adapt(error, scope.get("user")))


def report_html(release: Release) -> str:
    style = Markup("".join(file.read_text("utf-8") for file in sorted(STATIC.glob("*.css"))))
    return _templates().get_template("report.html").render(release=release, style=style)
