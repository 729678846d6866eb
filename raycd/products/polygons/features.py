"""Which patches become features, and with which fields."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import shapely

from raycd.cube.schema import CONFIDENCE_STEPS
from raycd.products.polygons.files import CORNERS
from raycd.products.polygons.patches import Patches
from raycd.products.polygons.runs import Places
from raycd.products.polygons.status import STATUSES, statuses
from raycd.products.polygons.tracing import trace
from raycd.products.polygons.wgs84 import in_wgs84
from raycd.products.request import Export
from raycd.products.stored import Stored

RUNS_AT_ONCE = 2**14  # which bounds the memory that tracing takes
LEEWAY = 1 - 1e-9  # so that rounding never drops a polygon that is just at a limit


@dataclass(frozen=True)
class Features:
    cube: Stored
    request: Export
    bands: tuple[str, ...]  # that get means

    @property
    def places(self) -> Places:
        return Places(self.cube.manifest.shape, self.cube.manifest.chunk)

    @cached_property
    def schema(self) -> pa.Schema:
        day = pa.date32() if self.cube.is_dated else pa.int32()
        fields = {
            "id": pa.string(),
            "date": day,
            "date_before": day,
            "area_m2": pa.float64(),
            "pixels": pa.int64(),
            "confidence_mean": pa.float64(),
            "confidence_max": pa.float64(),
            "alignment_unreliable": pa.bool_(),
            "status": pa.string(),
        }
        if "class" in self.cube.manifest.layers:
            fields["class"] = pa.int32()
        for band in self.bands:
            fields |= {f"before_{band}": pa.float64(), f"after_{band}": pa.float64()}
        if self.request.suffix == ".parquet":
            fields["bbox"] = pa.struct(dict.fromkeys(CORNERS, pa.float64()))
        return pa.schema(fields | {"geometry": pa.binary()})

    def passes(self, patches: Patches) -> np.ndarray:
        """Which whole patches pass the filters, as far as they are measured yet."""
        request = self.request
        passes = patches["inside"] & (_confidence(patches) >= request.min_confidence * LEEWAY)
        if request.min_area:
            sizes = patches["area" if self.cube.areas.are_known else "pixels"]
            passes &= sizes >= request.min_area * LEEWAY
        if request.status and "lasted" in patches.measures:
            passes &= np.isin(STATUSES, request.status)[statuses(patches)]
        return passes

    def tables(self, patches: Patches) -> Iterator[pa.Table]:
        """The features of those whole patches that pass."""
        return map(self._table, patches.only(self.passes(patches)).batches(RUNS_AT_ONCE))

    def _table(self, patches: Patches) -> pa.Table:
        grid, runs = self.cube.grid, patches.runs
        polygons = trace(runs, self.places, grid.transform)
        if self.request.suffix == ".geojson":
            polygons = in_wgs84(polygons, grid)
        steps, rows, columns = self.places.split(runs.starts[runs.firsts])
        seeds = zip(steps.tolist(), rows.tolist(), columns.tolist(), strict=True)
        dates = self.cube.dates
        values = {
            "id": [f"{dates[step + 1]}_{row}_{column}" for step, row, column in seeds],
            "date": self.cube.days[steps + 1],
            "date_before": self.cube.days[steps + 1] - patches["gap"],
            "area_m2": patches["area"],
            "pixels": patches["pixels"],
            "confidence_mean": _confidence(patches),
            "confidence_max": patches["confidence_max"] / CONFIDENCE_STEPS,
            "alignment_unreliable": patches["unreliable"],
            "status": np.array(STATUSES, object)[statuses(patches)],
            "geometry": shapely.to_wkb(polygons),
        }
        if "class" in self.schema.names:
            values["class"] = patches["classes"].argmax(axis=1).astype(np.int32) + 1
        for when in ("before", "after") if self.bands else ():
            with np.errstate(invalid="ignore"):  # the imagery may have lost these pixels
                means = patches[when][:, :-1] / patches[when][:, -1:]
            values |= {f"{when}_{band}": means[:, n] for n, band in enumerate(self.bands)}
        arrays = {
            name: pa.array(column, self.schema.field(name).type, from_pandas=True)  # NaN is null
            for name, column in values.items()
        }
        if "bbox" in self.schema.names:
            arrays["bbox"] = pa.StructArray.from_arrays(shapely.bounds(polygons).T, CORNERS)
        return pa.table(arrays, self.schema)


def _confidence(patches: Patches) -> np.ndarray:
    return patches["confidence"] / (patches["pixels"] * CONFIDENCE_STEPS)
