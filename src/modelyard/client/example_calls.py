"""Example calls to a release, as shell commands and Python."""

import json
import shlex
from typing import Any

from modelyard.schemas.release import Release
from modelyard.schemas.tasks import GENERATING, ROUTES

_QUESTION = "What is the capital of France?"
_TEXT = "Ada Lovelace loved her visit to Turin."


def name_to_call(release: Release) -> str:
    return release.model if release.live and not release.canary else release.id


def curl_call(release: Release, url: str, key: str) -> str:
    """Return a shell command. `key` is a shell expression that gives the API key."""
    body = shlex.quote(json.dumps(_sample_request(release)))
    post = (
        f'curl {shlex.quote(url + _path(release))} -H "Authorization: Bearer {key}" '
        "-H 'Content-Type: application/json'"
    )
    if release.task == "classify_image":  # An image is too long for a program's argument.
        return f'printf {body} "$(base64 < photo.jpg)" | {post} -d @-'
    return f"{post} -d {body}"


def python_call(release: Release, url: str) -> str | None:
    """Return a program for a generative model, which reads the key from OPENAI_API_KEY."""
    if release.task not in GENERATING:
        return None
    arguments = ", ".join(f"{k}={json.dumps(v)}" for k, v in _sample_request(release).items())
    method = _path(release).removeprefix("/v1/").replace("/", ".")
    return (
        "from openai import OpenAI\n"
        f"client = OpenAI(base_url={json.dumps(f'{url}/v1')})\n"
        f"reply = client.{method}.create({arguments})\n"
        f"print(reply.choices[0].{'message.content' if release.task == 'chat' else 'text'})"
    )


def _path(release: Release) -> str:
    assert release.task
    return ROUTES[release.task].format(model=name_to_call(release))


def _sample_request(release: Release) -> Any:
    if release.task in ("flow", "tensor"):
        return next(iter(release.spec.get("samples", [])), {})
    by_task: dict[str | None, dict[str, Any]] = {
        "chat": {"max_tokens": 100, "messages": [{"role": "user", "content": _QUESTION}]},
        "completion": {"max_tokens": 100, "prompt": "Once upon a time"},
        "classify_image": {"input": ["data:image/jpeg;base64,%s"]},
        "rerank": {"query": _QUESTION, "documents": [_TEXT, "Paris is the capital of France."]},
    }
    return {"model": name_to_call(release)} | by_task.get(release.task, {"input": [_TEXT]})
