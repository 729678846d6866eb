"""The one training loop. With torch.distributed set up, each worker runs it in step."""

from __future__ import annotations

import io
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor, distributed, nn

from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.core.prefetch import prefetch
from raycd.core.threads import create_thread_pool
from raycd.cube.store import Store
from raycd.inference.eager import autocast
from raycd.networks.protocol import Batch, Learner, WarpedPairs

CHECKPOINT = "checkpoint.pt"
WARM_UP = 0.04  # of the run
MOST_GRADIENT = 1.0
SAVE_EVERY, SAVE_SHARE = 30, 0.02  # seconds at the least, and the most of the time that it may take
SAY_EVERY = 15  # seconds
BEGIN_SHARE, BEGIN_MOST = 0.1, 240  # of the run, and in seconds, for `Network.begin`

log = logging.getLogger("raycd")


@dataclass(frozen=True)
class Schedule:
    """The run ends with whichever is spent first."""

    steps: float
    seconds: float

    def progress(self, step: int, seconds: float) -> float:
        return max(step / self.steps, seconds / self.seconds)

    @staticmethod
    def rate(progress: float) -> float:
        """The share of the highest learning rate: a short rise, and then half a cosine."""
        return min(0.05 + progress / WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2


class Lessons[B](Protocol):
    def batch(self, *seed: int) -> B:
        """The same for the same seed."""


@dataclass
class Loop[B: (Batch, WarpedPairs)]:
    network: Learner[B]
    crops: Lessons[B]
    device: Device
    seed: int
    store: Store  # for the checkpoint
    subject: str  # a digest of the data and the code, which a checkpoint must share
    step: int = 0
    seconds: float = 0  # spent in training, by earlier runs too
    losses: dict[str, float] = field(default_factory=dict)  # running means

    def __post_init__(self) -> None:
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.workers = distributed.get_world_size() if distributed.is_initialized() else 1
        self._optimizers = self.network.optimizers()
        self._groups = [group for each in self._optimizers for group in each.param_groups]
        self._rates = [group["lr"] for group in self._groups]

    def resume(self, overwrite: bool) -> bool:
        """Whether there is a checkpoint to go on from. Another run's needs `overwrite`."""
        if not (saved := self.store.get(CHECKPOINT)):
            return False
        state = torch.load(io.BytesIO(saved), "cpu", weights_only=True)
        if state["subject"] != self.subject:
            if not overwrite:
                raise other_run(self.store)
            return False
        self.network.load_state_dict(state["network"])
        for optimizer, own in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        self._groups = [group for each in self._optimizers for group in each.param_groups]
        self.step, self.seconds = state["step"], state["seconds"]
        self._say("Resuming at step %d.", self.step)
        return True

    def begin(self, schedule: Schedule) -> None:
        start = time.monotonic()
        batches = (self.placed(self.crops.batch(self.seed, self.rank, n, 1)) for n in count())
        self.network.begin(batches, min(BEGIN_SHARE * schedule.seconds, BEGIN_MOST))
        self.seconds += time.monotonic() - start

    def run(self, schedule: Schedule) -> None:
        objective: nn.Module = _Objective(self.network.train())
        if distributed.is_initialized():
            objective = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        start, before = time.monotonic() - self.seconds, self.seconds * (not self.step)
        next_save, next_word = 0.0, 0.0
        # The time that `begin` took is no progress.
        shortened = Schedule(schedule.steps, max(schedule.seconds - before, 1e-9))
        for batch in self._batches():
            progress = self._agreed(shortened.progress(self.step, self.seconds - before))
            if progress >= 1 and self.step:
                return
            self._learn(objective, batch, schedule.rate(min(progress, 0.5 if not self.step else 1)))
            self.step, self.seconds = self.step + 1, time.monotonic() - start
            if self.seconds >= next_save and not self.rank:
                self._save()
                took = time.monotonic() - start - self.seconds
                next_save = self.seconds + max(SAVE_EVERY, took / SAVE_SHARE)
            if self.seconds >= next_word:
                terms = ", ".join(f"{name} {value:.3f}" for name, value in self.losses.items())
                self._say("%3.0f%%, step %d: %s", 100 * progress, self.step, terms)
                next_word = self.seconds + SAY_EVERY

    def placed(self, batch: B) -> B:
        return type(batch)(*(part.to(self.device.kind, non_blocking=True) for part in batch))

    def logits(self, batch: B) -> Tensor:
        """In full precision, as a job on a CPU has them."""
        return self.network(*self.placed(batch)[:2]).float().cpu()

    def _batches(self) -> Iterator[B]:
        """A GPU would wait for its crops, so threads cut them ahead."""
        steps = range(self.step, 2**62)
        if self.device.kind == "cpu":
            yield from (self.crops.batch(self.seed, self.rank, step) for step in steps)
            return
        with create_thread_pool(self.device.threads, "raycd-crop") as threads:
            cut = partial(self.crops.batch, self.seed, self.rank)
            for batch in prefetch(threads, cut, steps, self.device.threads):
                yield self.placed(batch.result())

    def _learn(self, objective: nn.Module, batch: B, rate: float) -> None:
        torch.manual_seed(hash((self.seed, self.rank, self.step)))
        with autocast(self.device):
            terms = objective(batch)
        loss = torch.stack(list(terms.values())).sum()
        if not loss.isfinite():
            raise JobError(
                f"The loss is not a number at step {self.step}. Lower the model's rate, or set "
                "precision: fp32."
            )
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), MOST_GRADIENT)
        for group, highest in zip(self._groups, self._rates, strict=True):
            group["lr"] = highest * rate
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for name, term in terms.items():
            self.losses[name] = 0.95 * self.losses.get(name, term.item()) + 0.05 * term.item()

    def _agreed(self, progress: float) -> float:
        """Clocks differ, and all workers must stop at one step."""
        if not distributed.is_initialized():
            return progress
        shared = torch.tensor(progress, dtype=torch.float64, device=self.device.kind)
        distributed.broadcast(shared, 0)
        return shared.item()

    def _save(self) -> None:
        state = {
            "network": self.network.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "subject": self.subject,
            "step": self.step,
            "seconds": self.seconds,
        }
        torch.save(state, buffer := io.BytesIO())
        self.store.put(CHECKPOINT, buffer.getvalue())

    def _say(self, *message: Any) -> None:
        if not self.rank:
            log.info(*message)


def other_run(store: Store) -> JobError:
    return JobError(
        f"{store.url} holds an unfinished run with other settings, data or code. Choose another "
        "output, or replace it with --overwrite."
    )


class _Objective(nn.Module):
    """DistributedDataParallel follows only what goes through `forward`."""

    def __init__(self, network: Learner) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Batch | WarpedPairs) -> dict[str, Tensor]:
        return self.network.losses(batch)
