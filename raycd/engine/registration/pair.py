"""Co-registration alone: one image onto the grid and the geometry of another."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from odc.geo.geobox import GeoBox

from raycd.aligners.protocol import SPACING
from raycd.core.box import Box
from raycd.core.cancellation import CancellationToken
from raycd.core.device import Device
from raycd.core.errors import JobError
from raycd.core.image import NO_DATA
from raycd.core.threads import create_thread_pool
from raycd.cube.schema import LARGEST_CHUNK, space
from raycd.engine.resources import uses_gpu
from raycd.execution.pool_spec import get_local_node
from raycd.job import ALIGN_SETTINGS, AlignChoice, Job
from raycd.jobfile import make_job
from raycd.pipeline.alignment.fields import ShiftField, TileAlignment, blend_fields
from raycd.pipeline.alignment.inputs import make_frame
from raycd.pipeline.alignment.matchers import LoadedMatchers
from raycd.pipeline.alignment.methods import MatcherSpec
from raycd.pipeline.alignment.records import AlignmentRecords
from raycd.pipeline.alignment.search import PoseSearch
from raycd.pipeline.alignment.spec import Alignment, open_single_date
from raycd.pipeline.alignment.summary import ShiftSummary
from raycd.pipeline.alignment.tiles import Tile, get_node_box
from raycd.pipeline.alignment.tracker import AlignmentContext, TileTracker
from raycd.pipeline.decode import ImageLoader, ImageSource
from raycd.pipeline.records import MemoryRecords
from raycd.pipeline.resample import NEGLIGIBLE_SHIFT, interpolate_nodes
from raycd.pipeline.scene_index import REFERENCE

if TYPE_CHECKING:
    import xarray as xr

    from raycd.engine.registration.frames import Frames

MAX_MARGIN = 512
MAX_CONCURRENT_TILES = 8  # at once, which bounds the memory


@dataclass(frozen=True)
class Registration:
    """The field of one moving image. Its pixels are resampled when they are asked for."""

    alignment: Alignment
    device: Device
    results: Mapping[Tile, TileAlignment]
    grid: GeoBox  # the reference's; the alignment's has a margin around it
    margin: int

    @classmethod
    def find(
        cls, reference: Any, moving: Any, settings: Mapping[str, Any], frames: Frames | None = None
    ) -> Registration:
        job = _checked(moving, settings)
        fixed = _job(reference, {"input_storage": job.input_storage})
        grid, searches = open_single_date(fixed, None, "reference").grid, job.align.searches
        # What belongs on the reference may lie beside it, by the error of its georeferencing.
        reach = max(job.max_shift, searches * min(max(grid.shape.yx) // 2, MAX_MARGIN))
        margin = math.ceil(reach / SPACING) * SPACING if grid.crs else 0
        stack = open_single_date(job, grid.pad(margin), "moving image")
        on_grid, spec = open_single_date(fixed, stack.grid, "reference"), MatcherSpec.of(job)
        requested = Box.of(grid.shape.yx).moved(margin, margin)
        alignment = Alignment(
            stack, on_grid, job.max_shift, searches, True, matchers=spec, requested_box=requested
        )

        machine = get_local_node()
        device = Device("cuda" if uses_gpu(job, [machine], cluster=False) else "cpu")
        found = cls(alignment, device, {}, grid, margin)
        matchers = LoadedMatchers(spec, device.kind) if spec else None
        if matchers and frames:
            matchers.observe_frames = lambda box, made: frames.add(
                box.moved(-margin, -margin), made
            )
        found = replace(found, results=found._align_tiles(matchers, machine.cores))
        if frames:
            found._save_frames(frames, matchers)
        return found

    def _align_tiles(
        self, matchers: LoadedMatchers | None, cores: int
    ) -> dict[Tile, TileAlignment]:
        alignment = self.alignment
        tiles = alignment.tiles.find_tiles(Box.of(alignment.tiles.shape))
        if matchers:
            side, requested = matchers.spec.choice.window, alignment.requested_box
            windows = sum(alignment.tiles.count_windows(tile, side, requested) for tile in tiles)
            if cost := matchers.spec.cost(windows, replace(self.device, threads=cores), 1):
                cost.warn()
        with (
            closing(AlignmentRecords(MemoryRecords(), alignment)) as records,
            closing(ImageLoader(alignment.stack, self.device, alignment.reference)) as loader,
            create_thread_pool(min(cores, MAX_CONCURRENT_TILES), "raycd-align") as pool,
        ):
            is_large = matchers and matchers.spec.bytes  # one large network, on all the cores
            search = PoseSearch(alignment.always_searches)
            context = AlignmentContext(
                alignment,
                records,
                search,
                matchers,
                CancellationToken(),
                map if is_large else pool.map,
            )
            TileTracker.from_tiles(context, tiles, 0).align_until(ImageSource(loader), 1)
            series = {tile: records.get_tile_series(tile) for tile in tiles}
            return {tile: records.get(one, 0)[0] for tile, one in series.items() if one.keys}

    def _save_frames(self, frames: Frames, matchers: LoadedMatchers | None) -> None:
        """Add the flow, and the middle window's frames if none needed a second try."""
        alignment, whole = self.alignment, Box.of(self.grid.shape.yx)
        frames.add_flow(self._get_field(whole), whole.shape)
        if frames.windows:
            return
        side = (matchers.spec.choice if matchers else AlignChoice.of({})).window
        row, column = (length // 2 for length in whole.shape)
        window = Box(row, column, row, column).grown(side // 2) & whole
        box = self._add_margin(window)
        ends = [make_frame(alignment, n, self._source.read_box(n, box)) for n in (REFERENCE, 0)]
        frames.add(window, matchers.get_bridge().frames(*ends) if matchers else ends)

    def __getstate__(self) -> dict[str, Any]:
        return vars(replace(self))  # without the reader

    @property
    def moved(self) -> ShiftSummary:
        summaries, requested = [], self._add_margin(Box.of(self.grid.shape.yx))
        for tile, result in self.results.items():
            box, (shift, support, reference_date) = self.alignment.tiles.get_box(tile), result.field
            own = get_node_box(box & requested).within(get_node_box(box))
            if support[own].size:
                field = ShiftField(
                    shift[:, *own], support[own] * (reference_date == REFERENCE), reference_date
                )
                summaries.append(ShiftSummary.from_field(field, result.residual))
        return ShiftSummary.from_tiles(summaries)

    def pixels(self, box: Box) -> np.ndarray:
        """Float32 (band, y, x) in the moving image's own numbers, with NaN for no data."""
        image = self._source.read_image(0, self._add_margin(box), self._get_field(box).shift)
        return np.where(image.quality == NO_DATA, np.float32("nan"), image.pixels)

    def shift(self, box: Box) -> np.ndarray:
        nodes = torch.from_numpy(self._get_field(box).shift[None])
        shift = interpolate_nodes(nodes, torch.tensor([box[:2]]) % SPACING, box.shape)[0].numpy()
        return shift * (np.hypot(*shift) >= NEGLIGIBLE_SHIFT)

    def reliable(self, box: Box) -> np.ndarray:
        rows, columns = (
            (np.arange(side) + start % SPACING + SPACING // 2) // SPACING
            for start, side in zip(box[:2], box.shape, strict=True)
        )
        return (self._get_field(box).get_geometry(0) == REFERENCE)[:, columns][rows]

    def dataset(self) -> xr.Dataset:
        import dask.array as da
        import xarray as xr

        stack = self.alignment.stack
        chunks = da.core.normalize_chunks(LARGEST_CHUNK, self.grid.shape.yx)

        def lazy(part: Any, dtype: type, *leading: int) -> da.Array:
            def compute(block_info: Any = None) -> np.ndarray:
                (top, bottom), (left, right) = block_info[None]["array-location"][-2:]
                return part(Box(top, left, bottom, right))

            name = f"{part.__name__}-{os.urandom(16).hex()}"
            meta: np.ndarray = np.empty((0,) * (len(leading) + 2), dtype)
            return da.map_blocks(compute, chunks=(*zip(leading), *chunks), meta=meta, name=name)

        coordinates: dict[str, Any] = {"band": list(stack.bands), "axis": ["dx", "dy"]}
        for name, variable in space(self.grid).items():
            coordinates[name] = (variable.dimensions, variable.data, variable.attributes)
        layers = {
            "aligned": (("band", "y", "x"), lazy(self.pixels, np.float32, len(stack.bands))),
            "shift": (("axis", "y", "x"), lazy(self.shift, np.float32, 2)),
            "reliable": (("y", "x"), lazy(self.reliable, bool)),
        }
        about = {name: value for name, value in vars(self.moved).items() if value is not None}
        return xr.Dataset(layers, coordinates, about)

    def _add_margin(self, box: Box) -> Box:
        return box.moved(self.margin, self.margin)

    def _get_field(self, box: Box) -> ShiftField:
        fields = {tile: result.field for tile, result in self.results.items()}
        return blend_fields(self.alignment.tiles, fields.get, 0, self._add_margin(box), 0)

    @cached_property
    def _source(self) -> ImageSource:
        return ImageSource(ImageLoader(self.alignment.stack, self.device, self.alignment.reference))


def _checked(moving: Any, settings: Mapping[str, Any]) -> Job:
    job = _job(moving, settings)
    if unknown := [name for name in settings if name not in ALIGN_SETTINGS]:
        raise JobError(f"{unknown[0]} has no use here. Choose from {', '.join(ALIGN_SETTINGS)}.")
    if job.align.is_off or job.align.reference:
        raise JobError(
            "Here align is auto, match, roma or morph, and the reference is the first argument."
        )
    if job.align.bridge == "dates":
        raise JobError("A pair has no dates in between. Choose another bridge, or run a job.")
    return job


def _job(image: Any, settings: Mapping[str, Any]) -> Job:
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        import xarray as xr

        image = xr.DataArray(image, dims=("band", "y", "x")[-image.ndim :])
    # A file or an array keeps all of its bands. A folder's sensor says which are imagery.
    is_folder = isinstance(image, str | os.PathLike) and Path(image).is_dir()
    return make_job(image, {"sensor": None if is_folder else "none", "units": "raw", **settings})
