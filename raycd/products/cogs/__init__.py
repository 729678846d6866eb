"""Cloud-optimised GeoTIFFs of each date, or of what happened over all of them."""

from raycd.products.cogs.files import list_targets, write

__all__ = ["list_targets", "write"]
