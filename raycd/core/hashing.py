"""The digest that names stored work. Cube format 1 fixes it."""

from __future__ import annotations

import hashlib
import json


def hash_json(value: object) -> str:
    """Return 16 hexadecimal digits for bytes, or for a value that JSON can encode."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return hashlib.blake2b(data, digest_size=8).hexdigest()
