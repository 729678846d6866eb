"""The benchmarks' models, written as a user would write them. Their weights are random."""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional


class Siamese(nn.Module):
    """A ResNet-18 for both dates, and a light pyramid decoder on the features' differences."""

    def __init__(self, width: int = 32) -> None:
        import timm

        super().__init__()
        self.encoder = timm.create_model("resnet18", features_only=True, out_indices=(1, 2, 3, 4))
        self.laterals = nn.ModuleList(nn.Conv2d(depth, width, 1) for depth in (64, 128, 256, 512))
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, 1, 1),
        )

    def encode(self, image: Tensor) -> list[Tensor]:
        return self.encoder(image)

    def compare(self, before: list[Tensor], after: list[Tensor]) -> Tensor:
        levels = [
            lateral((one - other).abs())
            for lateral, one, other in zip(self.laterals, before, after, strict=True)
        ]
        merged = levels.pop()
        for level in reversed(levels):
            merged = level + functional.interpolate(merged, level.shape[2:])
        return functional.interpolate(self.head(merged), scale_factor=4, mode="bilinear")

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return self.compare(self.encode(before), self.encode(after))


class Difference(nn.Module):
    """Changed where the bands' mean absolute difference reaches `cut`."""

    def __init__(self, cut: float) -> None:
        super().__init__()
        self.cut = cut

    def forward(self, before: Tensor, after: Tensor) -> Tensor:
        return (after - before).abs().mean(1, keepdim=True) * (4 / self.cut) - 4


def siamese() -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Siamese().eval()


def difference(cut: float = 400) -> nn.Module:
    return Difference(cut).eval()


def built_in(name: str, **options: object) -> nn.Module:
    from raycd.networks import choose

    torch.manual_seed(0)
    return choose.build(name, choose.resolved(name, options), 3, pretrained=False).eval()


def fm_changenet() -> nn.Module:
    return built_in("fm-changenet")


def changeflow() -> nn.Module:
    return built_in("changeflow")


def save(name: str, path: str) -> None:
    """A built-in model's folder: python -m benchmarks.models NAME FOLDER"""
    from raycd.cube.store import Store
    from raycd.networks import choose, folder
    from raycd.settings import Storage
    from raycd.storage import Access
    from raycd.training.refining import about

    network = built_in(name)
    described = about(choose.resolved(name, {}), network.window, None)
    described = described.model_copy(update={"model": name, "bands": ("1", "2", "3")})
    folder.save(Store.at(path, Access(Storage())), network, described, "Random weights.")


if __name__ == "__main__":
    save(*sys.argv[1:])
