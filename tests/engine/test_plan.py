import datetime as dt
import json

import pytest
from typer.testing import CliRunner

import raycd
from benchmarks.continent import item, tiles
from benchmarks.imagery import archive
from raycd import display
from raycd.cli import app
from raycd.sources import product


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def scenes(tmp_path):
    return archive(tmp_path, 3, 256, 4, "uint16")


def stored(cube):
    layers = ("change", "confidence", "quality", "gap")
    return [path for layer in layers for path in cube.glob(f"{layer}/c/*/*/*")]


def catalogue(folder, days, places=2):
    first = dt.date(2023, 1, 1)
    some = tiles()[:places]
    items = [item(tile, first + dt.timedelta(day)) for day in range(days) for tile in some]
    path = folder / "items.json"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return path


def test_a_sample_writes_nothing_and_foretells_the_stored_bytes(scenes, tmp_path):
    output = tmp_path / "cube"
    facts = plan(*scenes, "-o", output, "--samples", 1)
    assert not output.exists()
    raycd.run(scenes, output)
    assert facts["sample"]["hours"] > 0
    assert facts["sample"]["bytes_stored"] == pytest.approx(
        sum(p.stat().st_size for p in stored(output)), rel=0.1
    )


def test_traffic_is_that_of_the_work_left(scenes, tmp_path):
    output = tmp_path / "cube"
    settings = {"detector": "benchmarks.models:difference", "align": "none"}
    options = ["-o", output, *(f"--{name}={value}" for name, value in settings.items())]
    facts = plan(*scenes, *options)
    assert facts["bytes_to_read"] == 3 * 256 * 256 * 4 * 2
    assert facts["bytes_to_write"] == 2 * 256 * 256 * 5
    raycd.run(scenes, output, **settings)
    written = [*stored(output), *output.glob("records/done/*/*")]
    assert facts["write_requests"] == len(written)
    after = plan(*scenes, *options, "--sample")
    assert (after["bytes_to_read"], after["write_requests"], after["sample"]) == (0, 0, None)


def test_a_long_catalogue_is_planned_without_its_assets_and_printed_briefly(tmp_path):
    facts = plan(catalogue(tmp_path, 300))
    assert (len(facts["dates"]), facts["scenes"]) == (300, 600)
    assert len(display.plan(facts).splitlines()) < 25


def test_items_that_declare_other_units_than_the_one_before_keep_their_own(tmp_path):
    path = catalogue(tmp_path, 3, places=1)
    document = json.loads(path.read_text())
    document["features"][1]["assets"]["red"]["raster:bands"][0]["scale"] = 0.0002
    path.write_text(json.dumps(document))
    assert [units.split()[2] for units in plan(path)["units"]] == ["0.0001", "0.0002"]


def test_too_many_scenes_are_refused_before_the_listing_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(product, "MOST_SCENES", 5)
    with pytest.raises(raycd.JobError, match="6 scenes or more, and the limit is 5"):
        raycd.run(catalogue(tmp_path, 10), tmp_path / "cube")
