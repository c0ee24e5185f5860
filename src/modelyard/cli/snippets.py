"""Ways to call a release, each of which works as pasted into another terminal."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from modelyard.domain.release import Release
from modelyard.settings import Settings

_QUESTION = "What is the capital of France?"


def snippets(release: Release, url: str, settings: Settings) -> list[str]:
    """The key is read from where it is kept, so that it shows on no screen and in no history."""
    name = release.model if release.live else release.id
    request: dict[str, object] = {"model": name, "max_tokens": 100}
    if release.task == "chat":
        route, field = "chat/completions", "message.content"
        request["messages"] = [{"role": "user", "content": _QUESTION}]
    else:
        route, field = "completions", "text"
        request["prompt"] = "Once upon a time"
    key = "$MODELYARD_API_KEY"
    if settings.key_file.exists():
        key = f"$(cat {shlex.quote(str(settings.key_file))})"
    home = f"MODELYARD_HOME={shlex.quote(str(settings.home))} " * ("MODELYARD_HOME" in os.environ)
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in request.items())
    return [
        f"{home}{_program()} chat {name}",
        f'curl {url}/v1/{route} -H "Authorization: Bearer {key}" '
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(request))}",
        f"OPENAI_API_KEY=\"{key}\" {shlex.quote(sys.executable)} - <<'END'\n"
        "from openai import OpenAI\n"
        f'client = OpenAI(base_url="{url}/v1")\n'
        f"reply = client.{route.replace('/', '.')}.create({arguments})\n"
        f"print(reply.choices[0].{field})\n"
        "END",
    ]


def _program() -> str:
    """By its whole path, since the other terminal may not have this environment active."""
    script = shutil.which("modelyard", path=Path(sys.executable).parent)
    return shlex.join([script] if script else [sys.executable, "-m", "modelyard"])
