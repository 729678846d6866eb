"""The speed of the label-free detectors on one core: python -m benchmarks.label_free [DATA]"""

import sys
import time
from pathlib import Path

import torch

import raycd
from benchmarks import baselines
from benchmarks.moved import DATA
from raycd.detectors import encoders, features

REPEATS = 3


def seconds(action):
    """The least CPU time of a few tries."""
    spent = []
    for _ in range(REPEATS):
        start = time.process_time()
        action()
        spent.append(time.process_time() - start)
    return min(spent)


def detecting(stack, detector):
    return seconds(lambda: raycd.detect(stack, detector=detector, align="none").change.values)


def main(data: Path = DATA):
    torch.set_num_threads(1)
    city = data / "oscd" / "cupertino"
    pair = raycd.open_stack([city / "imgs_1", city / "imgs_2"], bands="blue,green,red,nir").load()
    for side in (768, 3072):
        tiled = pair[..., :768, :768].pad(y=(0, side - 768), x=(0, side - 768), mode="symmetric")
        stack = tiled.drop_vars(["x", "y", "cloud", "spatial_ref"])
        ours = detecting(stack, "spectral")
        peer = seconds(lambda stack=stack: baselines.otsu(baselines.ir_mad(*stack.values)))
        print(f"{side} px: spectral {ours:.2f} s, IR-MAD {peer:.2f} s, {peer / ours:.1f}x")

    side = features.WINDOW + 2 * (features.WINDOW - features.OVERLAP)  # 3 x 3 windows
    photos = raycd.open_stack([data / "levir-cd" / date / "test_2.png" for date in "AB"]).load()
    photos = photos.drop_vars(["x", "y", "cloud"]).pad(y=(0, side - 1024), x=(0, side - 1024))
    encoder = encoders.pretrained(encoders.DINOV2)
    window = torch.randn(1, 3, features.WINDOW, features.WINDOW)
    with torch.no_grad():
        bare = seconds(lambda: [encoder(window) for _ in range(2 * 9)])
    ours = detecting(photos.fillna(0.5), "features")
    print(f"{side} px: features {ours:.2f} s, its encoder {bare:.2f} s, {ours / bare:.2f}x")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
