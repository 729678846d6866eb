"""Runs the block function lazily, as a dask graph."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import batched, product
from queue import LifoQueue
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.task_spec import DataNode, Task, TaskRef

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.hashing import hash_json
from raycd.cube.chunks import SHIFT_NODES
from raycd.cube.schema import LAYERS, SHIFT_SQUARE, Layers
from raycd.engine.estimate import second_try
from raycd.engine.plan import Plan
from raycd.engine.schedule import group_tiles
from raycd.execution.pool_spec import WorkerPoolSpec
from raycd.pipeline.alignment.records import AlignmentRecords
from raycd.pipeline.alignment.tiles import Tile
from raycd.pipeline.block_task import TaskFindings
from raycd.pipeline.calibration_field import Cell, CellFits
from raycd.pipeline.context import WorkerContext
from raycd.pipeline.processor import Processor, make_blank_layers
from raycd.pipeline.records import MemoryRecords
from raycd.pipeline.spec import Pipeline

TASK_PIXELS = 2**26  # over all of a task's steps, since it returns them together
CHUNK_PIXELS = 2**21  # steps share a chunk up to this: xarray decodes it whole, to eight bytes each


def lazy_cube(plan: Plan) -> xr.Dataset:
    """The cube that `run` would store, decoded as `open_cube` gives it."""
    pipeline, manifest = plan.pipeline, plan.manifest
    grid, span = Box.of(pipeline.crop.shape), plan.work.span
    side, area = plan.work.chunk, (span & grid).area
    depth = max(CHUNK_PIXELS // (Box.of((side, side)) & grid).area, 1)
    length = math.ceil(max(TASK_PIXELS // area, 4, 2 * pipeline.history_depth) / depth) * depth
    runs = [
        range(pipeline.step_count)[i : i + length] for i in range(0, pipeline.step_count, length)
    ]
    blocks = list(grid.tiled(span.shape))

    if cost := second_try(plan):
        cost.warn()

    token = hash_json([manifest.digests, span])
    pool = TaskRef(f"pool-{token}")
    processors = _ProcessorPool(pipeline, plan.pool_spec, len(blocks) * len(runs))
    graph: dict[Any, Any] = {pool.key: DataNode(pool.key, processors)}
    alignments: dict[Tile, Any] = {}
    for group in group_tiles(
        pipeline, pipeline.find_tiles(pipeline.crop.box), plan.pool_spec.device
    ):
        key: Any = (f"align-{token}", *group[0])
        graph[key] = Task(key, _ProcessorPool.align_tiles, pool, group)
        alignments |= dict.fromkeys(group, key)

    def get_records(tiles: list[Tile]) -> Task:
        return Task(None, _merge_records, *map(TaskRef, sorted({alignments[t] for t in tiles})))

    def get_fits(block: Box) -> Task:
        refs = {cell: TaskRef((f"calibrate-{token}", *cell)) for cell in pipeline.find_cells(block)}
        for cell, ref in refs.items():
            if ref.key not in graph:
                records = get_records(pipeline.find_cell_tiles(cell))
                graph[ref.key] = Task(ref.key, _ProcessorPool.calibrate_cell, pool, cell, records)
        return Task(None, _make_mapping, tuple(refs), *refs.values())

    for square in grid.squares(SHIFT_SQUARE):
        part: Any = (f"shift-{token}", 0, 0, *square.cells(SHIFT_SQUARE)[:2])
        box = pipeline.crop.to_grid(square & grid)
        tiles = pipeline.alignment.tiles.find_tiles(box) if pipeline.alignment else []
        graph[part] = Task(part, _ProcessorPool.get_shifts, pool, box, get_records(tiles))
    for block in blocks:
        box = pipeline.crop.to_grid(block)
        needs = get_fits(box), get_records(pipeline.find_tiles(box))
        for steps in runs:
            key = (f"block-{token}", steps.start, block.top, block.left)
            graph[key] = Task(key, _ProcessorPool.process_block, pool, block, steps, *needs)
            for name in manifest.layers:
                layer = TaskRef((f"layer-{token}", name, *key[1:]))
                graph[layer.key] = Task(layer.key, _layer, TaskRef(key), name)
                channel = (0,) * ("channel" in LAYERS[name].dimensions)
                for some, chunk in product(batched(steps, depth), block.tiled((side, side))):
                    part = (f"{name}-{token}", some[0] // depth, *channel, *chunk.cells(side)[:2])
                    graph[part] = Task(part, partial(_chunk, some, chunk.within(block)), layer)

    chunks = {"time": depth, "channel": -1, "y": side, "x": side}
    shift_chunks = (-1, -1, SHIFT_NODES, SHIFT_NODES)
    variables = {}
    for name, variable in plan.variables.items():
        data: Any = variable.data
        if data is None:
            sizes = shift_chunks if name == "shift" else tuple(map(chunks.get, variable.dimensions))
            data = da.Array(graph, f"{name}-{token}", sizes, variable.dtype, shape=variable.shape)
        variables[name] = xr.Variable(variable.dimensions, data, dict(variable.attributes))
    attributes = manifest.replace(complete=True).attributes
    return xr.decode_cf(xr.Dataset(variables, attrs=attributes))


def _layer(computed: dict[int, Layers], name: str) -> dict[int, np.ndarray]:
    return {step: layers[name] for step, layers in computed.items()}


def _chunk(
    steps: tuple[int, ...], place: tuple[slice, slice], layer: dict[int, np.ndarray]
) -> np.ndarray:
    return np.stack([layer[step][..., *place] for step in steps])


def _make_mapping(keys: tuple[Any, ...], *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _merge_records(*parts: MemoryRecords) -> MemoryRecords:
    return MemoryRecords({key: data for part in parts for key, data in part.records.items()})


class _ProcessorPool:
    """Lends each of dask's threads a processor, and loads no more than the plan has workers."""

    def __init__(self, pipeline: Pipeline, spec: WorkerPoolSpec, task_count: int) -> None:
        self._arguments = pipeline, spec, task_count
        self._pipeline, self._spec = pipeline, spec.limit_to_tasks(task_count)
        self._idle: LifoQueue[Processor | None] = LifoQueue()
        for _ in range(self._spec.workers):
            self._idle.put(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProcessorPool, self._arguments

    def align_tiles(self, tiles: tuple[Tile, ...]) -> MemoryRecords:
        with self._borrow_processor(records := MemoryRecords()) as processor:
            list(processor.align_tiles(tiles))
        return records

    def get_shifts(self, square: Box, store: MemoryRecords) -> np.ndarray:
        pipeline = self._pipeline
        layers = np.zeros(
            (pipeline.step_count, 2, *Box.of(square.shape).cells(SPACING).shape), np.float32
        )
        if pipeline.alignment:
            with closing(AlignmentRecords(store, pipeline.alignment)) as records:
                for step, layer in enumerate(layers):
                    if pipeline.scenes.touches(step + 1, square):
                        layer[:] = records.get_stored_shifts(step + 1, square)
        return layers

    def calibrate_cell(self, cell: Cell, records: MemoryRecords) -> CellFits:
        with self._borrow_processor(records) as processor:
            return processor.calibrate_cell(cell)

    def process_block(
        self, block: Box, steps: range, fits: dict[Cell, CellFits], records: MemoryRecords
    ) -> dict[int, Layers]:
        layers = dict.fromkeys(steps, make_blank_layers(self._pipeline, block))
        with self._borrow_processor(records) as processor:
            for step, get_layers in processor.process_block(block, steps, fits, TaskFindings()):
                layers[step] = get_layers()
        return layers

    @contextmanager
    def _borrow_processor(self, records: MemoryRecords) -> Iterator[Processor]:
        processor, spec = self._idle.get(), self._spec
        try:
            if processor:
                processor.context.use_store(records)
            else:
                context = WorkerContext(
                    self._pipeline, spec.device, records, spec.read_ahead, spec.stage_depth
                )
                processor = Processor(context)
            yield processor
        finally:
            self._idle.put(processor)
