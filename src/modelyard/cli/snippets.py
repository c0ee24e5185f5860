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


def snippets(release: Release, url: str, settings: Settings) -> dict[str, str]:
    """The key is read from its file, so that it shows on no screen and in no history."""
    name, key_file = release.model if release.live else release.id, str(settings.key_file)
    if release.task == "chat":
        route, body = "chat/completions", {"messages": [{"role": "user", "content": _QUESTION}]}
        field = "message.content"
    else:
        route, body, field = "completions", {"prompt": "Once upon a time"}, "text"  # type: ignore[dict-item]
    request = {"model": name, **body, "max_tokens": 100}
    if settings.key_file.exists():
        shell_key, python_key = (
            f"$(cat {shlex.quote(key_file)})",
            f"open({key_file!r}).read().strip()",
        )
    else:
        shell_key, python_key = (
            "$MODELYARD_API_KEY",
            '__import__("os").environ["MODELYARD_API_KEY"]',
        )
    arguments = ", ".join(f"{key}={json.dumps(value)}" for key, value in request.items())
    home = f"MODELYARD_HOME={shlex.quote(str(settings.home))} " * ("MODELYARD_HOME" in os.environ)
    return {
        "chat": f"{home}{_program()} chat {name}",
        "curl": f'curl {url}/v1/{route} -H "Authorization: Bearer {shell_key}" '
        f"-H 'Content-Type: application/json' -d {shlex.quote(json.dumps(request))}",
        "python": f"{shlex.quote(sys.executable)} - <<'END'\n"
        "from openai import OpenAI\n"
        f'client = OpenAI(base_url="{url}/v1", api_key={python_key})\n'
        f"reply = client.{route.replace('/', '.')}.create({arguments})\n"
        f"print(reply.choices[0].{field})\n"
        "END",
    }


def _program() -> str:
    """By its whole path, since the other terminal may not have this environment active."""
    script = shutil.which("modelyard", path=Path(sys.executable).parent)
    return shlex.join([script] if script else [sys.executable, "-m", "modelyard"])
