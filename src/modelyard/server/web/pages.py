"""Registration of every page, and of the static files."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from modelyard.server.web import (
    arena_pages,
    batch_pages,
    comparison_pages,
    model_pages,
    regression_pages,
    release_form,
    release_pages,
    sign_in_pages,
    worker_pages,
)
from modelyard.server.web.rendering import STATIC

BEHIND_SIGN_IN = (
    *(model_pages, release_pages, release_form, comparison_pages),
    *(arena_pages, batch_pages, worker_pages, regression_pages),
)


def add_to(app: FastAPI) -> None:
    for module in (sign_in_pages, *BEHIND_SIGN_IN):
        app.include_router(module.router, include_in_schema=False)
    app.mount("/ui/static", StaticFiles(directory=STATIC))
