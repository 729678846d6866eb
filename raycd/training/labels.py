"""Label rasters and polygons, read as truth on any grid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from affine import Affine
from odc.geo.geobox import GeoBox
from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader
from rasterio.warp import reproject
from rasterio.windows import Window

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.sources import lattice
from raycd.sources.aoi import load_aoi
from raycd.sources.downloads import Downloads
from raycd.sources.gdal import File, grid_of
from raycd.storage import Access
from raycd.training.codings import Census, Coding, codings
from raycd.training.datasets import LabelledPair, rasters
from raycd.training.metrics import UNSCORED

_PIECE = 2**22  # pixels that are counted at once
_PLANE = "EPSG:3857"  # stands in where neither grid has a CRS, since GDAL wants one


@dataclass(frozen=True)
class Label:
    """A label raster, with its place on the ground and the meaning of its numbers."""

    address: str
    access: Access
    grid: GeoBox
    coding: Coding
    palette: np.ndarray | None  # the brightness of each index, where it is the colours that count

    def read(self, grid: GeoBox | None = None) -> np.ndarray:
        """Truth on its own grid, or on another: uint8, with 0, 1 or UNSCORED."""
        grid = self.grid if grid is None else grid
        box = lattice.position_on_grid(self.grid, grid)
        if box is None:
            box = lattice.footprint_on(self.grid, grid, margin=1)
        box &= Box.of(self.grid.shape.yx)
        if not box.area:
            return np.full(grid.shape.yx, UNSCORED, np.uint8)
        # A much finer label is thinned as it is read, so that memory follows `grid`.
        step = max(max(box.shape) // (2 * max(grid.shape.yx)), 1)
        shape = (-(-box.shape[0] // step), -(-box.shape[1] // step))
        values = _use(self.address, self.access, lambda file: _values(file, box, shape))
        if self.palette is not None:
            values = np.ma.array(self.palette[values.data], mask=values.mask)
        place = self.grid[box.slices].transform @ Affine.scale(*np.divide(box.shape, shape)[::-1])
        source = GeoBox(shape, place, self.grid.crs)
        return resampled(self.coding.truth(values), source, grid, UNSCORED)

    def on(self, grid: GeoBox) -> Callable[[Box], np.ndarray]:
        return lambda box: self.read(grid[box.slices])


def pair_labels(pairs: Sequence[LabelledPair], access: Access) -> list[Label]:
    """Check every pair's label, and place it on the pair's imagery."""
    labels = _open([pair.label for pair in pairs], access)
    return [
        _placed(label, _grids(pair, access), pair.before)
        for label, pair in zip(labels, pairs, strict=True)
    ]


def truth_on(
    grid: GeoBox, address: str, access: Access, subject: str = "the cube"
) -> Callable[[Box], np.ndarray]:
    """A reader of a raster or of polygons, for any piece of a grid."""
    try:
        area = load_aoi(address, access)
    except JobError as error:
        fact = str(error).replace("The aoi", "The label file")
        raise JobError(fact) from None
    if area.polygons is None:
        return _placed(_open([address], access)[0], iter([grid]), subject).on(grid)
    if (area.outline.crs is None) != (grid.crs is None):
        raise JobError(
            f"Only one of {address} and {subject} has a CRS. "
            "Georeference both, or give a label raster of the same size."
        )
    if not lattice.footprint_on(grid, area.outline).area:
        raise JobError(f"The polygons of {address} lie outside {subject}. Check their CRS.")
    region = area.on(grid)
    return lambda box: region.inside(box).view(np.uint8)


def resampled(layer: np.ndarray, source: GeoBox, target: GeoBox, fill: int) -> np.ndarray:
    """A uint8 layer on another grid, by nearest neighbour."""
    if lattice.position_on_grid(target, source) == Box.of(target.shape.yx):
        return layer
    result = np.full(target.shape.yx, fill, np.uint8)
    reproject(
        layer, result, init_dest_nodata=False,
        src_transform=source.transform, src_crs=str(source.crs or _PLANE),
        dst_transform=target.transform, dst_crs=str(target.crs or _PLANE),
    )  # fmt: skip
    return result


def _open(addresses: Sequence[str], access: Access) -> list[Label]:
    def survey(address: str) -> tuple[Census, GeoBox, np.ndarray | None]:
        return _use(address, access, lambda file: _survey(file, address))

    surveys = list(map(survey, addresses))
    meanings = codings([census for census, _, _ in surveys])
    return [
        Label(census.address, access, grid, coding, palette)
        for (census, grid, palette), coding in zip(surveys, meanings, strict=True)
    ]


def _use[T](address: str, access: Access, action: Callable[[DatasetReader], T]) -> T:
    with closing(Downloads(access)) as downloads, closing(File(address, "", downloads)) as file:
        return file.use(action)


def _survey(file: DatasetReader, address: str) -> tuple[Census, GeoBox, np.ndarray | None]:
    """Count a raster's values, a strip at a time."""
    if len(_colours(file)) not in (1, 3):
        raise JobError(f"{address} has {file.count} bands, so it is no label. Give one band.")
    counts, nodata, rows = Counter[float](), None, max(_PIECE // file.width, 1)
    for top in range(0, file.height, rows):
        box = Box(top, 0, min(top + rows, file.height), file.width)
        values = _values(file, box, box.shape)
        kinds, pixels = np.unique(values.compressed(), return_counts=True)
        counts.update(dict(zip(kinds.tolist(), pixels.tolist(), strict=True)))
        if len(counts) > 2**16:
            break  # enough to tell that it is no map of two classes
        if np.ma.is_masked(values):
            untagged = np.nan if file.crs else 0  # a picture's transparent part is its background
            nodata = untagged if file.nodata is None else file.nodata
    if (palette := _palette(file, list(counts))) is not None:
        by_index, counts = counts, Counter()
        for index, count in by_index.items():
            counts[int(palette[int(index)])] += count
    return Census(address, counts, nodata), grid_of(file), palette


def _colours(file: DatasetReader) -> list[int]:
    """The bands without alpha, which in four is the last whatever it is tagged as."""
    bands = file.indexes[:3] if file.count == 4 else file.indexes
    return [band for band in bands if file.colorinterp[band - 1] != ColorInterp.alpha]


def _values(file: DatasetReader, box: Box, shape: tuple[int, int]) -> np.ma.MaskedArray:
    """One number a pixel: of a colour, the brightest part."""
    bands, window = _colours(file), Window.from_slices(*box.slices)
    read = file.read(bands, window=window, out_shape=(len(bands), *shape), masked=True)
    values = read.data.max(axis=0)
    return np.ma.array(values, mask=np.ma.getmaskarray(read).all(axis=0) | np.isnan(values))


def _palette(file: DatasetReader, used: list[float]) -> np.ndarray | None:
    """A picture on black goes by its colours. A map that is styled otherwise goes by its codes."""
    if file.colorinterp[0] != ColorInterp.palette:
        return None
    entries = file.colormap(1)
    colours = np.zeros((np.iinfo(file.dtypes[0]).max + 1, 3), np.uint8)
    colours[list(entries)] = [colour[:3] for colour in entries.values()]
    shown = colours[np.array(used, int)]
    return colours.max(axis=1) if (shown == 255).all() or (shown == 0).all(axis=1).any() else None


def _grids(pair: LabelledPair, access: Access) -> Iterator[GeoBox]:
    for image in (pair.before, pair.after):
        for file in rasters(image, access):
            yield _use(file.url, access, grid_of)


def _placed(label: Label, grids: Iterator[GeoBox], imagery: str) -> Label:
    """Unless both are georeferenced, a label lies on the first of `grids` that has its size."""
    tried = []
    for grid in grids:
        if label.grid.crs and grid.crs:
            if not lattice.footprint_on(label.grid, grid).area:
                raise JobError(f"{label.address} lies outside {imagery}. Check its georeferencing.")
            return label
        if grid.shape == label.grid.shape:
            return replace(label, grid=grid)
        tried.append(grid)
    finest = max(tried, key=lambda grid: grid.width)
    raise JobError(
        f"{label.address} is {label.grid.width} x {label.grid.height} px and {imagery} is "
        f"{finest.width} x {finest.height}. Give a label of the same size, or georeference both."
    )
