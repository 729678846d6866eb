"""Finding scenes, and reading one date on a piece of the grid."""

from raycd.sources.mosaic import Date, Placed
from raycd.sources.reader import Reader
from raycd.sources.stack import Stack, open_sources

__all__ = ["Date", "Placed", "Reader", "Stack", "open_sources"]
