"""A STAC collection for the cube and its exports, with an item for each step."""

from raycd.products.stac.collection import list_targets, write

__all__ = ["list_targets", "write"]
