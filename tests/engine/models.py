"""Models that show what the engine gave them."""

import os
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn import functional


class Echo(nn.Module):
    """Returns the first band of both dates, as values."""

    def forward(self, before, after):
        return torch.cat([before[:, :1], after[:, :1]], dim=1)


class Difference(nn.Module):
    def __init__(self, unit=1.0):
        super().__init__()
        self.unit = unit

    def forward(self, before, after):
        return (after - before).abs().mean(1, keepdim=True) * (20 / self.unit) - 4


class Wide(nn.Module):
    """Each answer depends on the neighbours and on the whole window, so any misstep shows."""

    def encode(self, image):
        return functional.avg_pool2d(image, 3, 1, 1) if min(image.shape[2:]) > 2 else image * 1

    def compare(self, before, after):
        change = (after - before).abs().mean(1, keepdim=True)
        return 6 * change - 1 + before.mean((1, 2, 3), keepdim=True) - after.mean((1, 2, 3), True)

    def forward(self, before, after):
        return self.compare(self.encode(before), self.encode(after))


class Blurred(nn.Module):
    """Spreads any difference over 9 px, as a network does."""

    def forward(self, before, after):
        change = (after - before).abs().mean(1, keepdim=True)
        return functional.max_pool2d(change, 9, 1, 4) * 40 - 4


class Logged(nn.Module):
    """A Siamese network that notes each load and each encoded window in a file."""

    def __init__(self, log, pause=0.0):
        super().__init__()
        self.log, self.pause = log, pause
        self.convolution = nn.Conv2d(3, 4, 3, padding=1)
        self._note("load")

    def encode(self, image):
        if image.mean() > 1000 and not image.frac().any():  # the archive's pixels, not a probe's
            time.sleep(self.pause)
            for _ in image:
                self._note("encode")
        return self.convolution(image / 3000)

    def compare(self, before, after):
        return (after - before).abs().mean(1, keepdim=True) * 20 - 3

    def forward(self, before, after):
        return self.compare(self.encode(before), self.encode(after))

    def _note(self, event):
        with Path(self.log).open("a") as file:
            file.write(f"{event} {os.getpid()}\n")


class Watched(Logged):
    """Notes which GPUs its process sees. The first window of a run can be held up.

    It waits until `company` processes have had a window, and with `outlast` until they have ended
    again. With `freeze`, its process sends itself that signal.
    """

    def __init__(self, log, company=1, outlast=False, freeze=0):
        super().__init__(log)
        self.company, self.outlast, self.freeze = company, outlast, freeze

    def encode(self, image):
        if image.mean() > 1000 and not image.frac().any():
            self._note(f"sees:{os.environ.get('CUDA_VISIBLE_DEVICES')}")
            if noted(self.log, "sees") == [os.getpid()]:
                self._hold_up()
        return super().encode(image)

    def _hold_up(self):
        os.kill(os.getpid(), self.freeze)
        while len(pids := set(noted(self.log, "sees"))) < self.company:
            time.sleep(0.05)
        if self.outlast:
            while any(map(psutil.pid_exists, pids - {os.getpid()})):
                time.sleep(0.05)
            self._note("outlasted")


def noted(log, event):
    """The process id of each such event."""
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(event)]
