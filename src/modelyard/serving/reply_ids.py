"""Reply ids, which encode their release so that feedback needs no record of each reply."""

import hashlib
import re
import secrets
from datetime import datetime

# An optional prefix such as `chatcmpl-`, the release's row id, a random part, and a checksum.
_ID = re.compile(r"(?:[a-z]+[-_])?(([0-9a-f]{8})[0-9a-f]{16}[0-9a-f]{8})")


def new_reply_id(release_id: int, created_at: datetime) -> str:
    return _with_checksum(f"{release_id:08x}{secrets.token_hex(8)}", created_at)


def read_reply_id(text: str) -> tuple[str, int] | None:
    """Return the id without its prefix and the release row id in it, or None if it is malformed."""
    match = _ID.fullmatch(text)
    return (match[1], int(match[2], 16)) if match else None


def is_reply_of(reply_id: str, created_at: datetime) -> bool:
    """Verify an id's checksum, which fails for a mistyped id or one from another installation."""
    return reply_id == _with_checksum(reply_id[:-8], created_at)


def _with_checksum(payload: str, created_at: datetime) -> str:
    salted = f"{payload}{created_at.microsecond}{created_at.second}".encode()
    return payload + hashlib.blake2s(salted, digest_size=4).hexdigest()
