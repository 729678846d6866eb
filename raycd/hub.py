"""Files from the Hugging Face hub, which is asked only for what its cache lacks."""

from __future__ import annotations

import re
from pathlib import Path


def is_id(name: str, file: str) -> bool:
    """An owner/name is a path if that is here, or if its parent is and the cache lacks `file`."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or Path(name).exists():
        return False
    return not Path(name).parent.exists() or cached(name, file) is not None


def cached(repository: str, file: str, commit: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repository, file, revision=commit)
    return Path(found) if isinstance(found, str) else None


def fetch(repository: str, file: str, commit: str | None = None) -> Path:
    if found := cached(repository, file, commit):
        return found
    from huggingface_hub import constants, hf_hub_download

    # Its variable is read at the import, which timm or the user may have done already.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    return Path(hf_hub_download(repository, file, revision=commit))
