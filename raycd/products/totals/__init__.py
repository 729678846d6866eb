"""Changed, unchanged and unseen area, for each date and each zone."""

from raycd.products.totals.table import write

__all__ = ["write"]
