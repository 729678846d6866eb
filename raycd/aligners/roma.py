"""RoMa (Edstedt et al., 2024) as a matcher, on the network that the romatch package builds."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raycd.aligners.checkpoints import Checkpoint, Published
from raycd.aligners.dense import Dense, Frame, Matcher
from raycd.core.errors import require
from raycd.detectors.identity import digest

VERSION = 1  # raise it when the same weights and frames give another flow
ROUND_TRIP = 4.0  # pixels: a match that returns this far from its start has no certainty
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's

_IMPORTING = threading.Lock()

_OUTDOOR = "https://github.com/Parskatt/storage/releases/download/roma/roma_outdoor.pth"
_DINOV2 = "https://dl.fbaipublicfiles.com/dinov2/dinov2_vitl14/dinov2_vitl14_pretrain.pth"
_REMEDY = (
    f"Download {_OUTDOOR} and {_DINOV2} into one folder, "
    "and name it with `align: {name: roma, weights: PATH}`."
)
OUTDOOR = Published(
    "RoMa", _OUTDOOR, "decoder.embedding_decoder.to_out.weight", (4097, 1024), _REMEDY
)
DINOV2 = Published("DINOv2 ViT-L/14", _DINOV2, "blocks.23.attn.qkv.weight", (3072, 1024), _REMEDY)


@dataclass(frozen=True)
class RoMa:
    """What an actor needs to load RoMa. Frames are resized to its two squares, as it expects."""

    own: Checkpoint
    backbone: Checkpoint
    coarse: int = 560  # a multiple of 14
    fine: int = 864

    @classmethod
    def find(cls, weights: str | None = None) -> RoMa:
        """From a folder or either file. Without one, what the cache lacks is downloaded."""
        require("roma", "Matching with RoMa", "romatch")
        if weights is None:
            return cls(OUTDOOR.find(None), DINOV2.find(None))
        path = Path(weights).expanduser()

        def other(file: Published) -> Checkpoint:
            beside = (path if path.is_dir() else path.parent) / file.name
            return file.find(next(filter(Path.is_file, (beside, file.cached)), beside))

        if path.name == DINOV2.name:
            return cls(other(OUTDOOR), DINOV2.find(path))
        return cls(OUTDOOR.find(path), other(DINOV2))

    @property
    def digest(self) -> str:
        settings = f"roma {VERSION} {self.coarse} {self.fine}"
        return digest(settings, self.own.digest, self.backbone.digest)

    def flops(self, side: int) -> float:
        """For a pair of any size. Fitted to torch's FlopCounterMode: a multiply-add is two."""
        pixels = self.coarse**2
        return (11.2e6 + 6.3 * pixels) * pixels + 3.26e6 * self.fine**2  # attention is quadratic

    def load(self, device: str) -> Matcher:
        own, frozen = self.own.state(), self.backbone.state()
        try:
            network = skeleton(own, frozen, self.coarse, self.fine)
        except RuntimeError as error:
            files = f"{self.own.path} or {self.backbone.path}"
            raise OUTDOOR.error(f"{files} does not fit RoMa's network") from error
        (backbone,) = network.encoder.dinov2_vitl14  # in a list, and so out of the state
        network.load_state_dict(own, assign=True)
        backbone.load_state_dict(frozen, assign=True)
        # On CUDA romatch casts to half precision by itself, and nowhere else.
        kind = torch.float16 if torch.device(device).type == "cuda" else torch.float32
        network.encoder.amp_dtype = kind
        backbone.to(device, kind)
        return _Loaded(network.to(device, torch.float32), torch.device(device))


class _Loaded:
    def __init__(self, network: Any, device: torch.device) -> None:
        self._network, self._device = network, device
        self._turn = threading.Lock()  # a pair takes gigabytes

    def match(self, reference: Frame, moving: Frame) -> Dense:
        if reference.is_blank or moving.is_blank:
            return Dense.unmatched(reference)
        pair = torch.stack([reference.pixels, moving.pixels]).to(self._device)
        mean, deviation = pair.new_tensor([MEAN, DEVIATION])[..., None, None]
        network = self._network
        with self._turn, torch.autocast(self._device.type, enabled=False):
            coarse, fine = (
                F.interpolate((pair - mean) / deviation, size, mode="bicubic", antialias=True)
                for size in ((network.h_resized, network.w_resized), network.upsample_res)
            )
            warp, certainty = network.match(
                coarse[:1], coarse[1:], im_A_high_res=fine[:1], im_B_high_res=fine[1:]
            )
        home = reference.pixels.device
        return converted(warp[0].to(home), certainty[0].to(home), reference, moving)


def converted(warp: Tensor, certainty: Tensor, reference: Frame, moving: Frame) -> Dense:
    """From RoMa's symmetric warp (y, 2x, 4) and certainty (y, 2x), of any resolution.

    The left half lies on the reference and the right half on the moving frame. Both hold (x, y) in
    the reference and then in the moving frame, from -1 to 1 between the outer edges of the pixels.
    """
    height, width = reference.clear.shape
    warp = warp.float().permute(2, 0, 1)
    # A match that leaves the frame is clamped to its edge, and so spoils its neighbours too.
    lost = ~(warp.abs() < 1).all(0)
    step = (warp[2:] - warp[:2]) * warp.new_tensor([width, height])[:, None, None] / 2
    planes = torch.cat([step, certainty[None], lost[None]]).nan_to_num(0, 0, 0)
    there, back = F.interpolate(torch.stack(planes.chunk(2, -1)), (height, width), mode="bilinear")
    flow = Dense(there[:2].clone(), there[2] * (there[3] == 0))
    miss = torch.hypot(*flow.then(Dense(-back[:2], back[2])).shift)
    tolerance = ROUND_TRIP * max(1, height / warp.shape[1], 2 * width / warp.shape[2])
    agreement = (1 - (miss / tolerance).square()).clamp(min=0).square()
    return Dense(flow.shift, (flow.certainty * agreement).clamp(0, 1)).between(reference, moving)


def skeleton(own: dict[str, Tensor], backbone: dict[str, Tensor], coarse: int, fine: int) -> Any:
    """romatch's network on the meta device, which takes no memory and draws no random numbers."""
    build = romatch().roma_outdoor
    shapes = [{key: value.to("meta") for key, value in state.items()} for state in (own, backbone)]
    with torch.device("meta"), _RealRanges():
        return build("meta", *shapes, coarse, fine, torch.float32, use_custom_corr=False)


class _RealRanges(TorchFunctionMode):
    """DINOv2 reads the numbers of a `linspace` while it is built."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "cpu"} if func is torch.linspace else {}))


def romatch() -> ModuleType:
    """The package, silenced, and without OpenCV until one of its functions for poses needs that.

    Matching never does, and the build that romatch installs needs libGL, which servers lack.
    """
    with _IMPORTING:
        import_module("loguru").logger.disable("romatch")
        deferred = ModuleType("cv2")
        sys.modules.setdefault("cv2", deferred)
        try:
            return import_module("romatch")
        finally:
            if sys.modules["cv2"] is deferred:
                del sys.modules["cv2"]
                vars(deferred)["__getattr__"] = lambda name: getattr(import_module("cv2"), name)
