"""Whether a change lasted. Each pixel is followed through its own clear dates, and then votes."""

from __future__ import annotations

import numpy as np

from raycd.core.box import Box
from raycd.cube.chunks import Chunk
from raycd.cube.schema import LAYERS, stored_threshold
from raycd.detectors.protocol import ENDED
from raycd.products.polygons.patches import Patches
from raycd.products.stored import Stored

STATUSES = ("provisional", "confirmed", "transient")
# A detector with a history calls a return to the look before last no change, but leaves it the
# confidence of these odds. Three quarters of that count, since smoothing lowers it at the edges.
RETURNED = stored_threshold(round(0.75 * ENDED**2 / (1 + ENDED**2), 2))


def follow(
    cube: Stored, chunk: Chunk, box: Box, pixels: np.ndarray, persist: int
) -> dict[str, np.ndarray]:
    """Which pixels stayed as they were for `persist` clear dates, and which changed again first."""
    # Against a baseline, a change that lasts is reported again, and silence is its end.
    lasting, detector = int(cube.has_baseline), cube.manifest.settings.get("detector", {})
    hides_returns = not lasting and detector.get("history", 1) > 1
    quiet, again = np.zeros(len(pixels), np.uint8), np.zeros(len(pixels), bool)
    for step in range(chunk.step + 1, len(cube.done)):
        later = chunk._replace(step=step)
        if not cube.covered[later]:
            continue
        waiting = (quiet < persist) > again
        if not cube.done[later] or not waiting.any():  # what is not computed may hold anything
            break
        change = cube.read("change", step, box).take(pixels)
        clear = waiting & (change != LAYERS["change"].fill)
        if hides_returns:
            change = change | (cube.read("confidence", step, box).take(pixels) >= RETURNED)
        quiet += clear & (change == lasting)
        again |= clear & (change != lasting)
    return {"lasted": quiet == persist, "again": again}


def statuses(patches: Patches) -> np.ndarray:
    """Indices into STATUSES. The two majorities exclude each other, so later dates undo neither."""
    pixels = patches["pixels"]
    return np.select([2 * patches["lasted"] > pixels, 2 * patches["again"] >= pixels], [1, 2])
