"""The page as one file, which may load nothing and which says that raycd wrote it."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import jinja2

from raycd.products.report.budget import LARGEST_PAGE
from raycd.products.staging import place
from raycd.storage import Access

SCRIPTS = ("words.js", "map.js", "charts.js", "shifts.js", "page.js")


def render(facts: Mapping[str, Any]) -> bytes:
    def text(name: str) -> str:
        return files(__package__).joinpath(name).read_text("utf-8")

    script = "\n".join(['"use strict";', *map(text, SCRIPTS)])
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.from_string(text("page.html")).render(
        facts,
        style=text("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return _sealed(page.encode(errors="replace"))  # a file's name need not be Unicode


def is_report(path: str, access: Access) -> bool:
    """Whether a file is a page just as raycd wrote it, so that nothing is lost by replacing it."""
    store, name = place(path, access)
    if not store.exists(name):
        return False
    system, inside = access.filesystem(path)
    try:
        found = access.retry(lambda: system.cat_file(inside, start=0, end=LARGEST_PAGE))
    except OSError:
        return False
    return found == _sealed(found[: -len(_sealed(b""))])


def _sealed(page: bytes) -> bytes:
    return page + f"\n<!-- raycd report {hashlib.sha256(page).hexdigest()} -->\n".encode()
