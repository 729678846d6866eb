import os

import pytest


def need(present, reason):
    """Skip on a user's machine when something is missing, but fail in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
