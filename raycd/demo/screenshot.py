"""The README's picture, which is the top of a report: python -m raycd.demo.screenshot PAGE PNG"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

WINDOW, WIDTH = (1280, 1635), 960  # pixels: of the browser, and of the picture


def screenshot(page: Path, target: Path) -> None:
    if not (chromium := shutil.which("chromium")):
        sys.exit("The picture is taken with chromium, which is not on the PATH. Install it.")
    with tempfile.TemporaryDirectory() as scratch:
        shot = Path(scratch, "page.png")
        options = [
            *("--headless", "--hide-scrollbars", "--virtual-time-budget=5000"),
            *(f"--user-data-dir={scratch}", f"--screenshot={shot}"),
            *["--no-sandbox"] * (os.getuid() == 0),  # as root, it starts no other way
            f"--window-size={WINDOW[0]},{WINDOW[1]}",
        ]
        command = [chromium, *options, page.absolute().as_uri()]
        subprocess.run(command, check=True, capture_output=True)
        with Image.open(shot) as whole:
            picture = whole.convert("RGB")
    picture.thumbnail((WIDTH, picture.height), Image.Resampling.LANCZOS)
    picture.quantize(256, Image.Quantize.FASTOCTREE).save(target, optimize=True)


if __name__ == "__main__":
    screenshot(*map(Path, sys.argv[1:]))
