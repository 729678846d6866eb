import os
from pathlib import Path

import pytest

from tests.needs import need

pytest_plugins = ["tests.servers"]

# No test may ask a cloud metadata service for anything.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    CPL_AWS_EC2_API_ROOT_URL="http://127.0.0.1:9",
    AWS_ACCESS_KEY_ID="raycd-test-key",
    AWS_SECRET_ACCESS_KEY="raycd-test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def data():
    """The folder of real imagery."""

    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    need(folder.is_dir(), "the real imagery in ../shared/data is not here")
    return folder
