"""A checkpoint's license, from the front matter of its model card."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

_MAX_FRONT_MATTER_CHARACTERS = 20_000


def license_in_card(card: Path) -> str:
    """Return "" if the card is missing or malformed, since a release does not need one."""
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        with card.open(encoding="utf-8-sig") as stream:
            start = stream.read(_MAX_FRONT_MATTER_CHARACTERS)
        if match := re.match(r"---\n(.*?)\n---", start, re.DOTALL):
            return license_in(yaml.safe_load(match[1]))
    return ""


def license_in(front_matter: Any) -> str:
    name = front_matter.get("license") if isinstance(front_matter, dict) else None
    return name[:100] if isinstance(name, str) else ""
