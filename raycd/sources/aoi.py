"""The area of interest: a lon/lat box, polygons, or a raster mask."""

from __future__ import annotations

import hashlib
import threading
from dataclasses import dataclass

import numpy as np
import shapely
from affine import Affine
from odc.geo.crs import CRS
from odc.geo.geobox import GeoBox
from rasterio.features import rasterize

from raycd.core.box import Box
from raycd.core.errors import JobError
from raycd.sources import lattice
from raycd.sources.gdal import NotARaster, describe
from raycd.sources.lattice import LON_LAT, Bounds
from raycd.sources.scene import Band, Scene
from raycd.storage import Access

_VECTORS = (".geojson", ".json", ".gpkg", ".shp", ".fgb", ".kml", ".gml", ".zip", "parquet")
_TILE = 512
# `rasterize` hides a warning by swapping the process's filters, which another thread would undo.
_DRAWING = threading.Lock()


@dataclass(frozen=True)
class Aoi:
    name: str
    token: str  # changes with the content
    outline: GeoBox  # a mask's own grid, or one that stands for the bounds of the polygons
    polygons: shapely.Geometry | None = None  # in the outline's CRS
    mask: Scene | None = None  # whose one band is inside wherever it is valid and not 0

    def missed(self) -> JobError:
        return JobError(
            f"The aoi ({self.name}) does not meet the imagery of two dates. "
            "Check it: a box is west, south, east, north, in degrees."
        )

    def bounds(self, crs: CRS | None) -> Bounds | None:
        if self.polygons is None or lattice.is_wide(self.outline):
            return lattice.extent(self.outline, crs)
        x, y = self._project(shapely.get_coordinates(self.polygons), crs)
        return None if np.isnan(x).any() else Bounds.around(x, y)

    def on(self, grid: GeoBox) -> Region:
        assert self.polygons is not None
        polygons = self.polygons
        if not lattice.same_crs(self.outline.crs, grid.crs) and lattice.is_wide(self.outline):
            polygons = self._near(grid)

        def pixels(points: np.ndarray) -> np.ndarray:
            x, y = self._project(points, grid.crs)
            if lattice.is_geographic(grid.crs):
                middle = lattice.centre(grid)[0]
                x = x + 360 * np.round((middle - (x.min() + x.max()) / 2) / 360)
            return np.column_stack(lattice.apply(~grid.transform, x, y))

        placed = shapely.transform(polygons, pixels)
        if polygons.is_empty or np.isnan(shapely.get_coordinates(placed)).any():
            raise self.missed()
        return Region(shapely.make_valid(placed, method="structure", keep_collapsed=False))

    def _near(self, grid: GeoBox) -> shapely.Geometry:
        """Without the distant parts, which the grid's CRS may be unable to show."""
        bounds = lattice.extent(grid.pad(max(grid.shape.yx) // 8 + 1), self.outline.crs)
        assert bounds is not None
        places = [bounds]
        if lattice.is_geographic(self.outline.crs):
            places = [bounds.turned(longitude) for longitude in (-360, 0, 360)]
        near = shapely.union_all([shapely.box(*place) for place in places])
        return shapely.segmentize(self.polygons & near, (bounds.right - bounds.left) / 256)

    def _project(self, points: np.ndarray, crs: CRS | None) -> tuple[np.ndarray, np.ndarray]:
        x, y = lattice.project(points[:, 0], points[:, 1], self.outline.crs, crs)
        if lattice.is_geographic(crs) and not lattice.is_wide(self.outline):
            x = lattice.unwrap(x, x[0])
        return x, y


@dataclass(frozen=True)
class Region:
    """Polygons in the pixels of the grid."""

    polygons: shapely.Geometry

    def inside(self, box: Box) -> np.ndarray:
        """Which pixels have their centre within."""
        # In tiles fixed to the grid, so that a centre on an edge always falls the same way.
        cells = box.cells(_TILE)
        inside = np.zeros(box.shape, bool)
        for row, column in np.ndindex(cells.shape):
            top, left = cells.top + row, cells.left + column
            tile = Box(top, left, top + 1, left + 1).scaled(_TILE)
            near = tile.grown(1)
            part = shapely.clip_by_rect(self.polygons, near.left, near.top, near.right, near.bottom)
            shared = tile & box
            if part.area > near.area - 1e-6:
                inside[shared.within(box)] = True
            elif part.area:
                corner = Affine.translation(tile.left, tile.top)
                inside[shared.within(box)] = drawn(part, tile.shape, corner)[shared.within(tile)]
        return inside

    def touched(self, shape: tuple[int, int], size: int) -> np.ndarray:
        """Which squares of `size` px it touches."""
        return drawn(self.polygons, shape, Affine.scale(size), all_touched=True)


def drawn(
    polygons: shapely.Geometry, shape: tuple[int, int], transform: Affine, all_touched: bool = False
) -> np.ndarray:
    with _DRAWING:
        return rasterize(
            [polygons], shape, transform=transform, all_touched=all_touched, dtype="uint8"
        ).view(bool)


def load_aoi(given: tuple[float, float, float, float] | str, access: Access) -> Aoi:
    if not isinstance(given, str):
        west, south, east, north = given
        if not (-90 <= south < north <= 90 and west != east and max(abs(west), abs(east)) <= 360):
            raise JobError(f"aoi: {given} is no box in degrees. Give west, south, east, north.")
        box = shapely.box(west, south, east + 360 * (east < west), north)
        return _polygonal(", ".join(f"{edge:g}" for edge in given), box, LON_LAT)
    if given.lower().endswith(_VECTORS):
        return _vector(given, access)
    try:
        raster = describe(given, access).raster
    except NotARaster:
        return _vector(given, access)
    filesystem, path = access.filesystem(given)

    def digest() -> str:
        with filesystem.open(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    assert raster.grid is not None
    token = hashlib.sha256(
        f"{access.retry(digest)}{raster.grid.transform[:6]}".encode()
    ).hexdigest()
    mask = Scene("aoi", given, token, 0, (Band(raster, 1, "aoi"),))
    return Aoi(given, token, raster.grid, mask=mask)


def _vector(address: str, access: Access) -> Aoi:
    from raycd.sources.vectors import read_layer  # pyarrow and a second GDAL are slow to import

    layer = read_layer(address, access)
    shapes = shapely.get_parts(layer.shapes)
    shapes = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    polygons = shapely.union_all(shapes[shapely.area(shapes) > 0])
    if polygons.is_empty:
        raise JobError(f"The aoi {address} holds no polygon. Give areas, not points or lines.")
    return _polygonal(address, polygons, layer.crs)


def _polygonal(name: str, polygons: shapely.Geometry, crs: CRS | None) -> Aoi:
    token = hashlib.sha256(polygons.normalize().wkb + str(crs).encode()).hexdigest()
    if lattice.is_geographic(crs):  # join the halves of an area that is split at the antimeridian
        parts = shapely.get_parts(polygons)
        east = [
            shapely.transform(p, lambda xy: xy + np.array([360, 0])) if p.bounds[2] <= 0 else p
            for p in parts
        ]
        if np.ptp(shapely.total_bounds(east)[::2]) < np.ptp(polygons.bounds[::2]) - 1:
            polygons = shapely.union_all(east)
    bounds = Bounds(*polygons.bounds)
    # Straight edges bend in another CRS.
    longest = max(bounds.right - bounds.left, bounds.top - bounds.bottom) / 256
    return Aoi(name, token, bounds.outline(crs), shapely.segmentize(polygons, longest))
