"""Products from xarray objects and Zarr stores, with what their coordinates tell of each scene."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from raycd.job import Job
from raycd.sources.exclusion import Exclusion
from raycd.sources.product import Product
from raycd.sources.provenance import PROPERTIES, from_properties

_NAMES = ("id", "platform", "constellation")


def array_products(source: Any, input: int, job: Job) -> list[Product]:
    from raycd.sources.arrays import array_scenes  # loads xarray

    scenes = array_scenes(source, job)
    coords = getattr(source, "coords", {})
    # stackstac keeps each item's properties as coordinates.
    columns = {
        name: np.broadcast_to(coords[name].values, len(scenes)).tolist()
        for name in (*_NAMES, *PROPERTIES)
        if name in coords and coords[name].dims in ((), ("time",))
    }
    exclusion, products = Exclusion.of(job), []
    for n, scene in enumerate(scenes):
        if exclusion.drops_id(scene.id):
            continue
        properties = {name: column[n] for name, column in columns.items() if column[n] is not None}
        names = " ".join(str(value) for value in properties.values())
        product = Product.of(scene, input, names, from_properties(names, properties), job)
        if product.provenance.offset is not None and product.sensor:
            # stackstac makes floats of everything, but rescales only by a declared scale.
            known = {"offset": 0} if "raster:bands" in coords else {"scale": product.sensor.scale}
            bands = tuple(
                replace(band, **known)
                if str(band.dtype).startswith("float") and label.common and "spec" in source.attrs
                else band
                for band, label in zip(scene.bands, product.labels, strict=True)
            )
            product = replace(product, scene=replace(scene, bands=bands))
        products.append(replace(product, is_guessed=isinstance(scene.day, int)))
    return products
