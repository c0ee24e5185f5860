"""Example calls to a release, ready to paste into another terminal."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from modelyard.client.example_calls import curl_call, name_to_call, python_call
from modelyard.core.settings import Settings
from modelyard.schemas.release import Release


def example_calls(release: Release, url: str, settings: Settings) -> list[str]:
    """Return shell snippets. They never contain the key, to keep it out of shell history."""
    key = "$MODELYARD_API_KEY"
    if settings.key_file.exists():
        key = f"$(cat {shlex.quote(str(settings.key_file))})"
    name, curl = name_to_call(release), curl_call(release, url, key)
    has_custom_home = "MODELYARD_HOME" in os.environ
    home = f"MODELYARD_HOME={shlex.quote(str(settings.home))} " if has_custom_home else ""
    if release.task == "classify_image":
        return [f"{home}{_executable()} classify {name} photo.jpg", curl]
    if not (program := python_call(release, url)):
        return [curl]
    return [
        f"{home}{_executable()} chat {name}",
        curl,
        f"OPENAI_API_KEY=\"{key}\" {shlex.quote(sys.executable)} - <<'END'\n{program}\nEND",
    ]


def _executable() -> str:
    """Return an absolute path, since the other terminal may not have this environment active."""
    script = shutil.which("modelyard", path=Path(sys.executable).parent)
    return shlex.join([script] if script else [sys.executable, "-m", "modelyard"])
