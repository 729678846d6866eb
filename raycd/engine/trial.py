"""Does a little of a plan's work in this process, to tell how long all of it will take."""

from __future__ import annotations

import bisect
import platform
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from raycd.core.box import Box
from raycd.core.device import Device
from raycd.cube.chunks import Chunk, ChunkWriter, Record
from raycd.cube.store import Store
from raycd.engine.estimate import Amounts
from raycd.engine.plan import Plan
from raycd.execution.pool_spec import get_local_node
from raycd.pipeline.block_task import TaskFindings
from raycd.pipeline.calibration_field import CellFits
from raycd.pipeline.context import WorkerContext
from raycd.pipeline.pairing import Pairing
from raycd.pipeline.processor import Processor
from raycd.pipeline.records import MemoryRecords
from raycd.pipeline.spec import Pipeline
from raycd.sources import Stack

DATES = 5  # of each piece
SECONDS_A_PIECE = 20  # on average; no piece is begun once these are spent
FIRST_DATE = 0.5  # of a step's cost: it is read, but compared with nothing


@dataclass(frozen=True)
class Forecast:
    hours: float  # for the planned pool_spec, once its workers are up
    bytes_stored: int
    pieces: int
    device: str  # that it was timed on
    hardware: str


def timed(plan: Plan, amounts: Amounts, pieces: int) -> Forecast:
    """Time up to `pieces` chunks, on a few dates each. Their layers go to a temporary folder."""
    device, start = _device(plan.pool_spec.device), time.perf_counter()
    trials: list[_Trial] = []
    for chunk in _spread(plan.work.left, pieces + 1):
        trials.append(_Trial(plan, device))
        trials[-1].run(chunk)
        if time.perf_counter() - start > SECONDS_A_PIECE * pieces:
            break
    trials = trials[1:] or trials  # the first pays for all that is done once

    def rate(name: str) -> float:
        return sum(one.costs[name] for one in trials) / (sum(t.units[name] for t in trials) or 1)

    def seconds(name: str, units: float, tasks: float) -> float:
        return rate(name) * units / min(plan.pool_spec.workers, max(tasks, 1))

    dates, blocks = amounts.dates - 1 + FIRST_DATE, amounts.steps / amounts.block.area
    total = (
        rate("load")
        + seconds("align", amounts.tiles * amounts.tile.area * dates, amounts.tiles)
        + seconds("survey", amounts.cells * amounts.dates, amounts.cells)
        + seconds("detect", amounts.ground * amounts.margins * dates, blocks)
    )
    cores = (
        f"{device.threads} core{'s' * (device.threads > 1)} of this {platform.machine()} machine"
    )
    hardware = torch.cuda.get_device_name() if device.kind == "cuda" else cores
    stored = round(rate("bytes") * amounts.steps)
    return Forecast(total / 3600, stored, len(trials), device.kind, hardware)


@dataclass
class _Trial:
    """One chunk through all the passes. Each has a cost, and the units of work that it bought."""

    plan: Plan
    device: Device
    costs: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    units: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def run(self, chunk: Chunk) -> None:
        crop = self.plan.pipeline.crop
        box = crop.to_grid(chunk.box(self.plan.work.chunk)) & crop.box
        pipeline, fits = _few_dates(self.plan, box, chunk.step + 1), CellFits()
        if pipeline.recipe.calibration:
            # Without sites, the samples are taken as they lie, or the whole cell would be aligned.
            sampled = pipeline if pipeline.uses_sites else replace(pipeline, alignment=None)
            with (
                closing(self._load(sampled)) as processor,
                self._timing("survey", pipeline.step_count + 1),
            ):
                fits = processor.calibrate_cell(pipeline.cells.find_nearest(box))
        with self._timing("load", 1):
            processor = self._load(pipeline)
        with closing(processor):
            if pipeline.alignment:
                tiles = pipeline.find_tiles(box)
                boxes = map(pipeline.alignment.tiles.get_box, tiles)
                dated = [(tile, len(pipeline.scenes.find_dates(tile))) for tile in boxes]
                with self._timing(
                    "align", sum(t.area * (n - 1 + FIRST_DATE) for t, n in dated if n)
                ):
                    list(processor.align_tiles(tiles))
            self._detect(processor, pipeline, chunk, box, fits)

    def _load(self, pipeline: Pipeline) -> Processor:
        spec = self.plan.pool_spec
        return Processor(
            WorkerContext(pipeline, self.device, MemoryRecords(), spec.read_ahead, spec.stage_depth)
        )

    def _detect(
        self, processor: Processor, pipeline: Pipeline, chunk: Chunk, box: Box, fits: CellFits
    ) -> None:
        fitted = dict.fromkeys(pipeline.find_cells(box), fits)
        units = pipeline.windows.add_halo(box).area * (pipeline.step_count + FIRST_DATE)
        with TemporaryDirectory() as folder, ThreadPoolExecutor(self.device.threads) as pool:
            writer = ChunkWriter(Store.at(folder, pipeline.stack.access), self.plan.work.chunk)
            box = pipeline.crop.to_cube(box)
            steps = processor.process_block(box, range(pipeline.step_count), fitted, TaskFindings())
            with self._timing("detect", units):
                for step, get_layers in steps:
                    record = Record(chunk._replace(step=step), 0)
                    writer.write(box, get_layers(), None, [record], pool.map)
            files = (path for path in Path(folder).rglob("*") if path.is_file())
            self.costs["bytes"] += sum(path.stat().st_size for path in files)
            self.units["bytes"] += box.area * pipeline.step_count

    @contextmanager
    def _timing(self, name: str, units: float) -> Iterator[None]:
        """Here a worker's threads may spill onto idle cores. In a run, others are using those."""
        clock, cpu = time.perf_counter(), time.process_time()
        yield
        waited, worked = time.perf_counter() - clock, time.process_time() - cpu
        slots = self.plan.pool_spec.slots if self.device.kind == "cpu" else 1
        cores = max(self.device.threads, get_local_node().cores // self.plan.pool_spec.workers)
        self.costs[name] += max(waited / slots, worked / cores)
        self.units[name] += units


def _device(planned: Device) -> Device:
    """A worker's device, or the nearest to it that this machine has."""
    here = get_local_node()
    device = replace(planned, threads=min(planned.threads, here.cores), compile=False)
    lacks_gpu = planned.kind == "cuda" and not here.gpus
    return replace(device, kind="cpu", precision="fp32") if lacks_gpu else device


def _spread(left: np.ndarray, count: int) -> Iterator[Chunk]:
    """Chunks that are left, evenly over the steps, and over the ground by the golden ratio."""
    ends = np.cumsum(left.sum(axis=(1, 2)))
    for n in range(count):
        step = int(np.searchsorted(ends, (n + 0.5) / count * ends[-1], "right"))
        places = np.argwhere(left[step])
        yield Chunk(step, *places[int((0.4 + n * 0.618) % 1 * len(places))].tolist())


def _few_dates(plan: Plan, box: Box, date: int) -> Pipeline:
    """The pipeline with only `date`, and those around it that show `box`."""
    whole = plan.pipeline
    showing = whole.scenes.find_dates(box)
    first = max(bisect.bisect_right(showing, date) - DATES, 0)
    kept = showing[first : first + DATES] if len(showing) > 1 else [date - 1, date]

    def cut(stack: Stack) -> Stack:
        return replace(stack, dates=tuple(stack.dates[n] for n in kept))

    days = [whole.stack.dates[n].day for n in kept]
    baseline = None if whole.pairing.baseline is None else days[0]
    return replace(
        whole,
        stack=cut(whole.stack),
        pairing=Pairing.from_days(days, whole.pairing.lookback, baseline),
        alignment=whole.alignment and replace(whole.alignment, stack=cut(whole.alignment.stack)),
    )
