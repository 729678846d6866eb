"""Change detection over imagery archives of any size."""

from raycd.api import (
    align,
    detect,
    evaluate,
    export,
    open_cube,
    open_stack,
    report,
    run,
    status,
    train,
)
from raycd.core.errors import (
    IncompleteCubeError,
    JobError,
    LeaseError,
    RaycdError,
    ReadError,
    StoreError,
)

__all__ = [
    "IncompleteCubeError",
    "JobError",
    "LeaseError",
    "RaycdError",
    "ReadError",
    "StoreError",
    "align",
    "detect",
    "evaluate",
    "export",
    "open_cube",
    "open_stack",
    "report",
    "run",
    "status",
    "train",
]
