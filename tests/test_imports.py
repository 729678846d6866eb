"""Imports run one way. Those inside functions count too, and those only for types do not."""

import ast
import subprocess
import sys

import pytest

from tests.archives import ROOT

# A module may import its own layer and those below. The longest name that fits decides.
LAYERS = [
    "__init__ __main__ api cli demo",
    "products training",
    "engine display progress",
    "pipeline",
    "sources picture",
    "aligners detectors inference networks",
    "cube jobfile",
    "execution",
    "job products.request storage settings hub aligners.protocol",
    "core",
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer.split()}
HOMES = {
    "ray": ("execution.ray",),
    "zarr": ("cube", "sources"),
    "rasterio": ("sources", "products", "demo", "training.labels", "engine.registration.geotiff"),
}
MODULES = {
    ".".join(path.relative_to(ROOT / "raycd").with_suffix("").parts): path
    for path in (ROOT / "raycd").rglob("*.py")
}


def imported(node):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def imports():
    for module, path in MODULES.items():
        yield from ((module, name) for name in imported(ast.parse(path.read_text())))


def depth(module):
    return DEPTHS[max((name for name in DEPTHS if f"{module}.".startswith(f"{name}.")), key=len)]


def test_no_module_imports_a_higher_layer():
    own = [(module, name[6:]) for module, name in imports() if name.startswith("raycd.")]
    assert [(module, name) for module, name in own if depth(name) < depth(module)] == []


def test_ray_zarr_and_gdal_stay_in_their_packages():
    used = {(module, name.partition(".")[0]) for module, name in imports()}
    assert {(m, name) for m, name in used if not m.startswith(HOMES.get(name, ""))} == set()


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("raycd, raycd.cli", {"torch", "ray", "numpy", "rasterio", "xarray"}),
        ("raycd.detectors, raycd.inference.sliding_window", {"ray", "rasterio", "zarr"}),
        ("raycd.engine.run", {"torch", "ray"}),  # so that Ray starts while torch loads
        ("raycd.engine.dask_runner", {"ray"}),
        (", ".join(f"raycd.products.{kind}" for kind in ("polygons", "cogs", "totals")), {"torch"}),
    ],
)
def test_importing_loads_no_more_than_it_needs(modules, unwanted):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split()
    assert not unwanted & set(loaded)
