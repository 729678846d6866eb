"""Fits a job to the machines: the engine, the workers and the size of a block."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from dask.system import CPU_COUNT

from raycd.core.box import Box
from raycd.core.device import GPU_BATCH_PIXELS, Device, Precision
from raycd.core.errors import JobError
from raycd.cube.schema import LARGEST_CHUNK
from raycd.engine.tasks import Work
from raycd.execution.pool_spec import Node, WorkerPoolSpec
from raycd.job import Job
from raycd.pipeline.spec import Pipeline
from raycd.sources import Stack
from raycd.sources.crop import Crop

GIB = 2**30
WORKER_BASE = GIB // 2  # an idle worker, with torch loaded
# Pixels read, over all dates, below which starting Ray takes longer than it saves.
SMALL_NEURAL_JOB, SMALL_JOB = 40e6, 400e6
# The threads of one process keep this many cores busy, in half the memory of actors. There, Ray is
# only worth it on jobs of many minutes, for outliving a worker's crash.
FEW_CORES, FEW_CORES_FACTOR = 4, 25
MAX_SHARED_THREADS = 4  # of one CPU worker, beyond which they wait for the interpreter
MAX_BLOCK = {"cpu": 8192, "cuda": 12288}
# Bytes for each pixel: an anchor's features and spectra, and a GPU's intermediate tensors.
ANCHOR_BYTES, GPU_ALIGNMENT_BYTES, GPU_DETECTION_BYTES = 11, 160, 250
GPU_MEMORY_FRACTION, GPU_RESERVE = 0.8, 2 * GIB  # the rest is for fragmentation, and the model
# Pixel-steps for each worker from which `torch.compile` repays a cold start.
MIN_COMPILED_PIXELS = {"cpu": 10e9, "cuda": 100e9}
STRIPED_BLOCK = 1024
LONG_TASK = 6  # steps: from here a second task would hold more memory than its early start is worth


def uses_gpu(job: Job, nodes: list[Node], cluster: bool) -> bool:
    present = any(node.gpus for node in nodes)
    is_requested = job.device == "cuda" or bool(job.gpus_per_worker)
    if is_requested and not present and not cluster:  # a cluster's autoscaler may still bring some
        raise JobError("The job asks for a GPU, but torch finds none here. Use --device cpu.")
    return is_requested or (job.device == "auto" and job.gpus_per_worker is None and present)


def choose_pool_spec(
    job: Job, pipeline: Pipeline, nodes: list[Node], cluster: bool
) -> WorkerPoolSpec:
    gpu_nodes = [node for node in nodes if node.gpus]
    on_gpu = uses_gpu(job, nodes, cluster)
    engine = _choose_engine(
        job,
        pipeline.stack,
        pipeline.crop,
        pipeline.recipe.neural,
        cluster,
        few_cores=not (cluster or on_gpu) and nodes[0].cores <= FEW_CORES,
    )

    if on_gpu:
        nodes = gpu_nodes or [Node(1, 1, 16 * GIB)]
        gpus = job.gpus_per_worker or 1
        worker_counts = [node.gpus * int(1 / gpus) if engine == "ray" else 1 for node in nodes]
        threads = job.cpus_per_worker or min(
            n.cores // p for n, p in zip(nodes, worker_counts, strict=True)
        )
    else:
        nodes = [node for node in nodes if node.cores] or [Node(1, 0, 4 * GIB)]
        gpus, threads = 0, job.cpus_per_worker or _choose_thread_count(job, pipeline, nodes, engine)
        worker_counts = [max(node.cores // threads, 1) for node in nodes]
    if not cluster and job.workers:
        worker_counts = [job.workers]
    memory = min(node.memory // count for node, count in zip(nodes, worker_counts, strict=True))

    cuda = on_gpu and job.device != "cpu"  # a job may hold GPUs for a model that uses them itself
    precision = _choose_precision(job, pipeline, cuda)
    if precision == "int8" and pipeline.recipe.neural and not cluster:
        from raycd.inference.int8 import check_cpu  # it loads torch

        check_cpu()
    kind: Literal["cpu", "cuda"] = "cuda" if cuda else "cpu"
    device = Device(kind, max(threads, 1), precision, job.batch_size, job.compile is True)
    pool_spec = WorkerPoolSpec(engine, job.workers or sum(worker_counts), gpus, device, memory)
    return replace(pool_spec, requires_gpu=job.device == "cuda", stall=job.stall, wait=job.wait)


def choose_block(
    job: Job, pipeline: Pipeline, pool_spec: WorkerPoolSpec, chunk: int | None
) -> tuple[Box, int]:
    """The shape of a task, which is one block or a row of them, and the side of a chunk.

    A cube that exists has its `chunk` already.
    """
    block = job.block or _choose_block_side(pipeline, pool_spec)
    # Side by side, blocks would each decode the same stripes. A network costs far more than that.
    joins = pipeline.stack.stripe > block and not (
        job.block or pipeline.recipe.neural or block >= max(pipeline.crop.shape)
    )
    block = min(block, STRIPED_BLOCK) if joins else block
    chunk = chunk or min(block, LARGEST_CHUNK)
    block = math.ceil(block / chunk) * chunk
    across = math.ceil(pipeline.crop.shape[1] / block) if joins else 1
    rows = (Box.of((block, block * math.ceil(across / n))) for n in range(1, across))
    fitting = (
        row
        for row in rows
        if estimate_block_bytes(pipeline, pool_spec, row) <= _get_memory_budget(pipeline, pool_spec)
    )
    return next(fitting, Box.of((block, block))), chunk


def overlap_io(
    spec: WorkerPoolSpec, pipeline: Pipeline, block: Box, remote: bool
) -> WorkerPoolSpec:
    """Overlap the stages further where one would wait for another, as far as memory allows."""
    image_bytes = _get_padded_area(pipeline, block) * _get_resident_bytes(pipeline)
    if spec.device.kind == "cuda":  # decoding two dates at once covers the gaps in each
        return replace(spec, slots=2, read_ahead=min(max(GIB // image_bytes, 2), 8), stage_depth=2)
    spare = min(max(spec.memory // 2 - estimate_block_bytes(pipeline, spec, block), 0), GIB // 4)
    if _has_regional_stages(pipeline) and spec.device.threads > 1:
        # Their serial parts overlap with detection, and a small block has few parallel ones.
        is_small = 2 * image_bytes < spare
        spec = replace(spec, read_ahead=int(is_small), stage_depth=1 + is_small)
    if remote:
        return replace(spec, slots=2, read_ahead=min(max(spare // (2 * image_bytes), 1), 8))
    return spec


def fit_pool_to_work(
    job: Job, pipeline: Pipeline, pool_spec: WorkerPoolSpec, work: Work, cluster: bool
) -> WorkerPoolSpec:
    """The workers for the work that is left, with none idle."""
    left = work.spans_left
    tasks = max(int(left.sum()), 1)
    if left.any(axis=(1, 2)).sum() >= LONG_TASK:
        pool_spec = replace(pool_spec, slots=1)
    if job.compile == "auto" and _repays_compiling(pipeline, pool_spec, work):
        pool_spec = replace(pool_spec, device=replace(pool_spec.device, compile=True))
    if cluster or job.cpus_per_worker:
        max_workers = tasks if cluster and not job.workers else 0
        return replace(pool_spec, workers=min(pool_spec.workers, tasks), max_workers=max_workers)
    if not job.workers and not pool_spec.gpus and pipeline.recipe.neural:
        # Splitting a block's dates encodes one of them twice, so a few cores share a block first.
        blocks = int(left.any(axis=0).sum())
        tasks = min(
            tasks, max(blocks, math.ceil(pool_spec.workers * pool_spec.device.threads / FEW_CORES))
        )
    return pool_spec.limit_to_tasks(tasks)


def estimate_worker_bytes(pipeline: Pipeline, spec: WorkerPoolSpec, block: Box) -> int:
    return WORKER_BASE + _get_matcher_bytes(pipeline) + estimate_block_bytes(pipeline, spec, block)


def estimate_block_bytes(pipeline: Pipeline, spec: WorkerPoolSpec, block: Box) -> int:
    """About how much of the host's memory the tasks of one worker take."""
    area, stack = _get_padded_area(pipeline, block), pipeline.stack
    held = stack.pixel_bytes * (stack.dates_per_read - 1)
    decoded = _get_resident_bytes(pipeline) * (spec.slots * spec.read_ahead + 1 + spec.stage_depth)
    if spec.device.kind == "cuda":  # torch rounds a pinned buffer up to a power of two
        return int(area * (held + 2 * decoded + 8 * _get_layer_bytes(pipeline)))
    return int(
        area * (held + decoded + _get_state_bytes(pipeline) + 2 * _get_layer_bytes(pipeline))
    )


def estimate_gpu_bytes(pipeline: Pipeline, block: Box) -> int:
    """About how much of a GPU's memory one task takes."""
    area = _get_padded_area(pipeline, block)
    buffers = 7 * _get_resident_bytes(pipeline) + 4 * _get_layer_bytes(pipeline)
    alignment = (GPU_ALIGNMENT_BYTES + 2 * pipeline.stack.pixel_bytes) * bool(pipeline.alignment)
    detection = GPU_DETECTION_BYTES * pipeline.recipe.planes // 5 * min(area, GPU_BATCH_PIXELS)
    return int(GPU_RESERVE + detection + area * (_get_state_bytes(pipeline) + buffers + alignment))


def always_needs_ray(job: Job, stack: Stack, crop: Crop) -> bool:
    """Whether the job runs on Ray whatever its detector is, and whether or not there is a GPU."""
    few_cores = CPU_COUNT <= FEW_CORES
    return (
        _choose_engine(job, stack, crop, is_neural=False, cluster=False, few_cores=few_cores)
        == "ray"
    )


def _choose_engine(
    job: Job, stack: Stack, crop: Crop, is_neural: bool, cluster: bool, few_cores: bool
) -> Literal["local", "ray"]:
    if job.engine != "auto":
        return job.engine
    areas = (sum(crop.to_cube(placed.box).area for placed in date.scenes) for date in stack.dates)
    pixels = sum(min(area, crop.box.area) for area in areas)
    limit = SMALL_NEURAL_JOB if is_neural else SMALL_JOB
    small = pixels < limit * (FEW_CORES_FACTOR if few_cores else 1)
    return "local" if small and not (cluster or job.workers or job.gpus_per_worker) else "ray"


def _repays_compiling(pipeline: Pipeline, spec: WorkerPoolSpec, work: Work) -> bool:
    kind = spec.device.kind
    if kind == "cpu" and (pipeline.recipe.neural or not pipeline.recipe.calibration):
        return False  # a CPU runs a network in ONNX Runtime
    return int(work.left.sum()) * work.chunk**2 / spec.workers >= MIN_COMPILED_PIXELS[kind]


def _choose_precision(job: Job, pipeline: Pipeline, on_gpu: bool) -> Precision:
    if job.precision == "fp16" and not on_gpu:
        raise JobError("precision: fp16 needs a GPU. Use fp32, bf16 or int8 on a CPU.")
    if job.precision == "int8" and on_gpu:
        raise JobError("precision: int8 is for CPUs. Use fp16 on a GPU, or add --device cpu.")
    if job.precision != "auto":
        return job.precision
    if not (on_gpu and pipeline.recipe.neural):
        return "fp32"
    band = pipeline.stack.dates[0].scenes[0].scene.bands[0]
    overflows = band.scale in (None, 1) and band.dtype not in ("uint8", "float32", "float64")
    return "bf16" if overflows else "fp16"  # fp16 ends at 65,504, and unscaled numbers pass that


def _choose_thread_count(job: Job, pipeline: Pipeline, nodes: list[Node], engine: str) -> int:
    cores = min(node.cores for node in nodes)
    if job.workers:
        return min(max(sum(node.cores for node in nodes) // job.workers, 1), cores)
    if engine == "local" and (pipeline.recipe.neural or _get_matcher_bytes(pipeline)):
        return cores  # one copy of the model
    if _has_regional_stages(pipeline) and not (
        pipeline.recipe.neural or _get_matcher_bytes(pipeline)
    ):
        return cores // math.ceil(cores / MAX_SHARED_THREADS)  # they pool their memory for a block
    # One core each is the most efficient, as long as each worker has the memory for large blocks.
    needed = 2 * GIB + _get_matcher_bytes(pipeline)
    return min(max(math.ceil(needed * node.cores / node.memory) for node in nodes), cores)


def _get_matcher_bytes(pipeline: Pipeline) -> int:
    return pipeline.matchers.bytes if pipeline.matchers else 0


def _has_regional_stages(pipeline: Pipeline) -> bool:
    """Whether a block needs pixels from far beyond its halo, so that a large one saves decoding."""
    return bool(pipeline.alignment or pipeline.recipe.calibration)


def _choose_block_side(pipeline: Pipeline, spec: WorkerPoolSpec) -> int:
    """Halos are read and computed twice, so blocks are as few as memory allows, and even."""

    def count_blocks(side: int) -> int:
        return Box.of(pipeline.crop.shape).cells(side).area

    def fits_memory(side: int) -> bool:
        block, device = Box.of((side, side)), spec.device
        if (
            device.kind == "cuda"
            and estimate_gpu_bytes(pipeline, block) > device.memory * GPU_MEMORY_FRACTION
        ):
            return False
        return estimate_block_bytes(pipeline, spec, block) <= _get_memory_budget(pipeline, spec)

    has_halo = pipeline.recipe.overlap or pipeline.alignment or spec.device.kind == "cuda"
    largest = MAX_BLOCK[spec.device.kind] if has_halo else LARGEST_CHUNK
    sides = [
        side
        for side in (1024, *range(LARGEST_CHUNK, largest + 1, LARGEST_CHUNK))
        if fits_memory(side)
    ]
    return min(min(sides, key=count_blocks, default=512), max(pipeline.crop.shape))


def _get_memory_budget(pipeline: Pipeline, spec: WorkerPoolSpec) -> int:
    """The wider the halo, and the more dates reuse a block's state, the more a large one saves."""
    available = spec.memory // 2 - WORKER_BASE
    threads = min(spec.device.threads, MAX_SHARED_THREADS)
    if spec.device.kind == "cuda":
        return available
    if pipeline.recipe.neural:
        return min(available, 4 * GIB)
    return min(available, 3 * GIB * threads if pipeline.history_depth > 1 else GIB * threads)


def _get_padded_area(pipeline: Pipeline, block: Box) -> int:
    margin = pipeline.recipe.window if pipeline.recipe.overlap else 0
    return math.prod(map(min, np.add(block.shape, margin).tolist(), pipeline.shape))


def _get_resident_bytes(pipeline: Pipeline) -> int:
    """For each pixel of a decoded date, with its masks."""
    return pipeline.stack.pixel_bytes + 2


def _get_layer_bytes(pipeline: Pipeline) -> int:
    recipe = pipeline.recipe
    return 5 + 4 * (recipe.channels if recipe.output == "values" else len(recipe.extras))


def _get_state_bytes(pipeline: Pipeline) -> float:
    """For each pixel: its history, its encoding, its anchor and its blended output."""
    recipe, stride = pipeline.recipe, pipeline.recipe.window - pipeline.recipe.overlap
    history = (
        4 * recipe.planes + 4 + (pipeline.history_depth - 1) * 2 * (len(pipeline.stack.bands) + 1)
    )
    windows = (history * recipe.window**2 + recipe.encoding_bytes) / stride**2
    return windows + ANCHOR_BYTES * bool(pipeline.alignment) + 4 * recipe.channels
