"""Example calls to a release, ready to paste into another terminal."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from modelyard.core.settings import Settings
from modelyard.schemas.release import Release
from modelyard.schemas.tasks import GENERATING, ROUTES

_QUESTION = "What is the capital of France?"
_TEXT = "Ada Lovelace loved her visit to Turin."


def example_calls(release: Release, url: str, settings: Settings) -> list[str]:
    """Return shell snippets. They never contain the key, to keep it out of shell history."""
    name = release.model if release.live else release.id
    key = "$MODELYARD_API_KEY"
    if settings.key_file.exists():
        key = f"$(cat {shlex.quote(str(settings.key_file))})"
    assert release.task
    path = ROUTES[release.task].format(model=name)
    request = _sample_request(release, name)
    post = (
        f"curl {url}{path} -H \"Authorization: Bearer {key}\" -H 'Content-Type: application/json'"
    )
    body = shlex.quote(json.dumps(request))
    curl = f"{post} -d {body}"
    has_custom_home = "MODELYARD_HOME" in os.environ
    home = f"MODELYARD_HOME={shlex.quote(str(settings.home))} " if has_custom_home else ""
    if release.task == "classify_image":  # An image is too long for a program's argument.
        return [
            f"{home}{_executable()} classify {name} photo.jpg",
            f'printf {body} "$(base64 < photo.jpg)" | {post} -d @-',
        ]
    if release.task not in GENERATING:
        return [curl]
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in request.items())
    return [
        f"{home}{_executable()} chat {name}",
        curl,
        f"OPENAI_API_KEY=\"{key}\" {shlex.quote(sys.executable)} - <<'END'\n"
        "from openai import OpenAI\n"
        f'client = OpenAI(base_url="{url}/v1")\n'
        f"reply = client.{path.removeprefix('/v1/').replace('/', '.')}.create({arguments})\n"
        f"print(reply.choices[0].{'message.content' if release.task == 'chat' else 'text'})\n"
        "END",
    ]


def _sample_request(release: Release, name: str) -> Any:
    if release.task in ("flow", "tensor"):
        return next(iter(release.spec.get("samples", [])), {})
    by_task: dict[str | None, dict[str, Any]] = {
        "chat": {"max_tokens": 100, "messages": [{"role": "user", "content": _QUESTION}]},
        "completion": {"max_tokens": 100, "prompt": "Once upon a time"},
        "classify_image": {"input": ["data:image/jpeg;base64,%s"]},
        "rerank": {"query": _QUESTION, "documents": [_TEXT, "Paris is the capital of France."]},
    }
    return {"model": name} | by_task.get(release.task, {"input": [_TEXT]})


def _executable() -> str:
    """Return an absolute path, since the other terminal may not have this environment active."""
    script = shutil.which("modelyard", path=Path(sys.executable).parent)
    return shlex.join([script] if script else [sys.executable, "-m", "modelyard"])
