"""Finds the scenes of a stack that touch a box, and digests them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raycd.core.box import Box
from raycd.core.hashing import hash_json
from raycd.sources import Stack
from raycd.sources.scene import Band, Scene

REFERENCE = -1  # the date index of a job's own reference image


@dataclass(frozen=True)
class SceneIndex:
    stack: Stack

    def touches(self, date: int, box: Box) -> bool:
        """Return whether any scene of the date may have pixels in `box`."""
        return bool(self._find_touching(date, box).any())

    def touches_each(self, date: int, boxes: np.ndarray) -> np.ndarray:
        """Return `touches` for each of (box, 4)."""
        area = Box(*boxes[:, :2].min(0), *boxes[:, 2:].max(0))
        scenes = self.get_footprints(date, area)[:, None]
        return ((scenes[..., :2] < boxes[:, 2:]) & (scenes[..., 2:] > boxes[:, :2])).all(2).any(0)

    def is_expired(self, date: int, box: Box) -> bool:
        """Return whether any scene of the date in `box` has left the inputs."""
        if date == REFERENCE:
            return False
        scenes, touching = self.stack.dates[date].scenes, self._find_touching(date, box)
        return any(scenes[index].scene.is_expired for index in np.flatnonzero(touching))

    def find_dates(self, box: Box) -> list[int]:
        return [date for date in range(len(self.stack.dates)) if self.touches(date, box)]

    def get_footprints(self, date: int, box: Box) -> np.ndarray:
        """Return the (scene, 4) boxes of the date's scenes that touch `box`."""
        return self._edges[date].T[self._find_touching(date, box)]

    def hash_dates(self, box: Box) -> list[str]:
        """Return for each date a digest of its scenes in `box` and of all earlier ones."""
        digests = [""]
        for index, date in enumerate(self.stack.dates):
            touching = np.flatnonzero(self._find_touching(index, box))
            scenes = [hash_scene(date.scenes[position].scene) for position in touching]
            digests.append(hash_json([digests[-1], str(date.day), scenes]))
        return digests[1:]

    def _find_touching(self, date: int, box: Box) -> np.ndarray:
        top, left, bottom, right = self._edges[date]
        return (top < box.bottom) & (bottom > box.top) & (left < box.right) & (right > box.left)

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        boxes = ([placed.box for placed in date.scenes] for date in self.stack.dates)
        return [np.array(of_date).reshape(-1, 4).T for of_date in boxes]


def hash_scene(scene: Scene) -> str:
    """Cube format 1 fixes the keys and the order of what is hashed here."""
    if scene.is_expired:
        return scene.expired_digest

    def format_band(band: Band) -> str:
        return repr((band.name, band.index, band.scale, band.offset, band.fill))

    mask = scene.mask and {
        "band": format_band(scene.mask.band),
        "values": scene.mask.values,
        "bits": scene.mask.bits,
        "fill_values": scene.mask.fill_values,
        "fill_bits": scene.mask.fill_bits,
        "margin": scene.mask.margin,
    }
    return hash_json([scene.address, scene.version, list(map(format_band, scene.bands)), mask])
