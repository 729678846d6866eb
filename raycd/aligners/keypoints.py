"""kornia's SIFT and LoFTR as matchers: one affine map, trusted near the matches that agree."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raycd.aligners.checkpoints import Checkpoint, Published
from raycd.aligners.dense import Dense, Frame, Matcher, positions
from raycd.core.errors import JobError
from raycd.detectors.identity import digest

VERSION = 1  # raise it when the same weights and frames give another flow
KINDS = ("sift", "loftr")
# These four are in the pixels that are matched, which are a frame's own unless it is large.
SMALLEST = 32
MARGIN = 4  # between a keypoint and a mask, at least
TOLERANCE = 2.5  # of an inlier
CELL = 8  # inliers in one cell count as one
STRETCH = 3.0  # a map that scales any direction by more is a fit to chance
REACH = 1 / 8  # of an inlier's support, as a share of the frame's side

_OUTDOOR = "https://huggingface.co/kornia/loftr/resolve/main/loftr_outdoor.ckpt"
OUTDOOR = Published(
    "LoFTR",
    _OUTDOOR,
    "loftr_coarse.layers.0.q_proj.weight",
    (256, 256),
    f"Download {_OUTDOOR}, and name it with `align: {{matcher: loftr, weights: PATH}}`.",
)


@dataclass(frozen=True)
class Keypoints:
    """What an actor needs to load one of kornia's matchers."""

    kind: str = "sift"
    checkpoint: Checkpoint | None = None

    @classmethod
    def find(cls, kind: str = "sift", weights: str | None = None) -> Keypoints:
        """LoFTR's weights are a file or a folder. Without one they are downloaded, once."""
        if kind not in KINDS:
            raise JobError(f"There is no keypoint matcher {kind!r}. Choose {' or '.join(KINDS)}.")
        if kind == "loftr":
            return cls(kind, OUTDOOR.find(weights))
        if weights is not None:
            raise JobError("SIFT takes no weights. Leave `weights` out, or choose roma or loftr.")
        return cls(kind)

    @property
    def digest(self) -> str:
        return digest(f"{self.kind} {VERSION}", self.checkpoint.digest if self.checkpoint else "")

    def flops(self, side: int) -> float:
        """For one pair. Fitted to torch's FlopCounterMode, with every cell of LoFTR's matched."""
        pixels = min(side, _LoFTR.largest) ** 2 if self.checkpoint else 0
        return (2.9e6 + pixels / 8) * pixels  # each cell is compared with every other

    def load(self, device: str) -> Matcher:
        return _Fitted(_LoFTR(self.checkpoint, device) if self.checkpoint else _SIFT())


class _Finder(Protocol):
    largest: int  # side; larger frames are reduced
    multiple: int  # of which the sides must be
    least: int  # cells with inliers, below which a fit may be chance
    share: float  # of the matches that are inliers, likewise

    def matches(self, grey: Tensor, clear: Tensor) -> Tensor:
        """(frame, match, 2) as x and y, from two frames (frame, 1, y, x)."""


class _SIFT:
    """On the CPU, where it is quick and its sums have one order."""

    largest, multiple, least, share = 1024, 1, 7, 0.0

    def matches(self, grey: Tensor, clear: Tensor) -> Tensor:
        from kornia.feature import SIFTFeatureScaleSpace, get_laf_scale, match_smnn

        count = min(max(grey[0].numel() // 64, 256), 4096)
        sift = SIFTFeatureScaleSpace(count, descriptor_backend="pyramid")
        places, descriptors = [], []
        for image, valid in zip(grey, clear, strict=True):
            # With the mask, its edges do not use up the count.
            usable = F.max_pool2d((~valid).float(), 2 * MARGIN + 1, 1, MARGIN) == 0
            shapes, strength, described = sift(image[None], usable[None].float())
            centres, radius = shapes[0, :, :, 2], get_laf_scale(shapes).flatten()
            # A blob is found from what lies within half its descriptor's radius.
            keep = (strength[0] > 0) & _away(centres, (radius / 2).clamp(min=MARGIN), valid[0])
            places.append(centres[keep])
            descriptors.append(described[0, keep])
        pairs = match_smnn(descriptors[0], descriptors[1], 0.9)[1]
        return torch.stack([places[0][pairs[:, 0]], places[1][pairs[:, 1]]])


class _LoFTR:
    # Its matches come in patches, the wrong ones too, so it takes more of them.
    largest, multiple, least, share = 640, 8, 24, 0.25

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        from kornia.feature import LoFTR

        with torch.device("meta"):  # which draws no random numbers
            network: Any = LoFTR(pretrained=None)
        try:
            network.load_state_dict(checkpoint.state(), assign=True)
        except RuntimeError as error:
            raise OUTDOOR.error(f"{checkpoint.path} does not fit LoFTR's network") from error
        old = network.pos_encoding  # its table is in no checkpoint
        cells = (self.largest // self.multiple,) * 2
        network.pos_encoding = type(old)(old.d_model, cells, old.temp_bug_fix)
        self._network, self._device = network.to(device, torch.float32).eval(), torch.device(device)

    def matches(self, grey: Tensor, clear: Tensor) -> Tensor:
        # LoFTR's own masks are for padding: it takes all beyond their extent for a border.
        first, second = grey.to(self._device).chunk(2)
        with torch.autocast(self._device.type, enabled=False):
            found = self._network({"image0": first, "image1": second})
        points = torch.stack([found["keypoints0"], found["keypoints1"]]).cpu()
        radius = torch.tensor(self.multiple)
        keep = _away(points[0], radius, clear[0, 0]) & _away(points[1], radius, clear[1, 0])
        return points[:, keep]


@dataclass(frozen=True)
class _Fitted:
    finder: _Finder

    def match(self, reference: Frame, moving: Frame) -> Dense:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._match(reference, moving)

    def _match(self, reference: Frame, moving: Frame) -> Dense:
        finder, shape = self.finder, reference.clear.shape
        reduction = min(1, finder.largest / max(shape))
        size = [round(n * reduction / finder.multiple) * finder.multiple for n in shape]
        if min(size) < SMALLEST or reference.is_blank or moving.is_blank:
            return Dense.unmatched(reference)
        grey = torch.stack([reference.pixels, moving.pixels]).mean(1, keepdim=True).cpu()
        masked = ~torch.stack([reference.clear, moving.clear])[:, None].cpu()
        points = finder.matches(
            F.interpolate(grey, size, mode="bilinear", antialias=True),
            F.adaptive_max_pool2d(masked.float(), size) == 0,
        )
        if (fit := _fit(points, finder)) is None:
            return Dense.unmatched(reference)
        matrix, inliers = (part.to(reference.pixels.device) for part in fit)
        scale = matrix.new_tensor([size[1] / shape[1], size[0] / shape[0]])[:, None, None]
        places = (positions(reference.clear) + 0.5) * scale - 0.5
        x, y = matrix[:2, :2].T[..., None, None]
        shift = (x * places[0] + y * places[1] + matrix[:2, 2, None, None] - places) / scale
        overall = min(1, len(inliers) / (2 * finder.least))
        certainty = overall * _support(inliers, places, REACH * math.sqrt(math.prod(size)))
        return Dense(shift, certainty).between(reference, moving)


def _away(points: Tensor, radius: Tensor, clear: Tensor) -> Tensor:
    """Whether the square around each point is all clear, as far as it is in the frame."""
    total = F.pad((~clear).cumsum(0).cumsum(1), (1, 0, 1, 0))
    end = torch.tensor(clear.shape[::-1])
    (left, top), (right, bottom) = (
        edge.round().long().clamp(torch.zeros_like(end), end).T
        for edge in (points - radius[..., None], points + radius[..., None] + 1)
    )
    return total[bottom, right] - total[top, right] == total[bottom, left] - total[top, left]


def _fit(points: Tensor, finder: _Finder) -> tuple[Tensor, Tensor] | None:
    """The affine map and the centres of the cells with its inliers, unless it may be chance."""
    from kornia.geometry.ransac import RANSAC

    if points.shape[1] < finder.least:
        return None
    # With a seed it has a generator of its own. On failure nothing is an inlier.
    matrix, agree = RANSAC("affine", TOLERANCE, confidence=0.9999, seed=0)(*points)
    if agree.sum() < max(finder.least, finder.share * len(agree)):
        return None
    cells = [(side // CELL).unique(dim=0) for side in points[:, agree]]
    most, least = torch.linalg.svdvals(matrix[:2, :2])
    plausible = matrix[:2, :2].det() > 0 and 1 / STRETCH < least <= most < STRETCH
    # Inliers along one line say nothing of the map across it.
    if not plausible or min(map(len, cells)) < finder.least or _width(cells[0]) < 0.5:
        return None
    return matrix, (cells[0] + 0.5) * CELL


def _width(points: Tensor) -> Tensor:
    """The standard deviation in the direction where it is least."""
    return torch.linalg.svdvals(points - points.mean(0))[-1] / math.sqrt(len(points))


def _support(inliers: Tensor, places: Tensor, reach: float) -> Tensor:
    """From 0 far from any inlier to 1 among several."""
    across, down = (
        torch.exp(-0.5 * ((axis - centre[:, None]) / reach).square().clamp(max=36))
        for axis, centre in zip((places[0, 0], places[1, :, 0]), inliers.T, strict=True)
    )
    near = down.T @ across
    return (1 - torch.exp(-near)) * (near > 0.01)
