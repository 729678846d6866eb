"""Frames between two images, from Stable Diffusion, by DiffMorpher's method (arXiv 2312.07409)."""

from raycd.aligners.morph.settings import Morph

__all__ = ["Morph"]
