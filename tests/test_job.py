import json
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from tests.archives import assert_same_cube, cli, snapshot, write_series

CLEAN = """\
inputs:
  - {path: 2020_01/a.TIF, date: 2020-01-01}
  - {path: 2020_01/b.TIF, date: 2021-06-01}
output: out.zarr
end: 2021-06-01
bands: [1, 3]
scale: 0.0001
pairing: last-clear
"""

AS_SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "quoted dates": CLEAN.replace("2021-06-01", '"2021-06-01"'),
    "compact dates": CLEAN.replace("2021-06-01", "20210601"),
    "times of day": CLEAN.replace("2021-06-01", "2021-06-01T10:30:00Z"),
    "a year as the end": CLEAN.replace("end: 2021-06-01", "end: 2021"),
    "an exponent": CLEAN.replace("0.0001", "1e-4"),
    "a list as text": CLEAN.replace("[1, 3]", "1, 3"),
    "capitals": CLEAN.replace("last-clear", "Last_Clear"),
    "an empty setting": CLEAN + "threshold:\n",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for path, name in zip(write_series(folder / "2020_01", 2), "ab", strict=True):
        path.rename(path.with_name(f"{name}.TIF"))
    (folder / "clean.yaml").write_text(CLEAN)
    raycd.run(folder / "clean.yaml")
    return folder


@pytest.mark.parametrize("form", AS_SAVED)
def test_job_files_as_people_save_them_mean_the_same(folder, form):
    (folder / "JOB.YML").write_bytes(AS_SAVED[form].encode())
    summary = raycd.run(folder / "JOB.YML")
    assert (summary.blocks_skipped, summary.blocks_computed) == (1, 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("treshold: 0.4", "Did you mean 'threshold'"),
        ("mask: {band: 1, value: [3]}", "Did you mean 'values'"),
        ("scale: 2", "line 9: scale is given twice"),
        ("start: 01/02/2020", "start: '01/02/2020' is not a date"),
        ("start: 2020-13-01", "start: .*month"),
        ("threshold: 50", "threshold: 50 does not fit"),
        ("window: 64\noverlap: 64", "overlap must be less than window"),
        ("exclude: *.png", "line 9.*quotes"),
    ],
)
def test_a_wrong_job_file_names_the_cause(folder, line, message):
    (folder / "wrong.yaml").write_text(CLEAN + line)
    with pytest.raises(raycd.JobError, match=message):
        raycd.run(folder / "wrong.yaml")


def test_options_override_the_file_and_are_relative_to_the_working_folder(folder, tmp_path):
    options = ["-o", "here.zarr", "--bands", "2", "--bands", "3", "--threshold", "0.8", "--json"]
    result = cli("run", folder / "clean.yaml", *options, cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    assert (summary["blocks_total"], summary["blocks_computed"]) == (1, 1)
    assert {"plan", "read", "detect", "write", "total"} <= summary["seconds"].keys()
    assert "1/1 blocks" in result.stderr
    lazy = raycd.detect(folder / "clean.yaml", bands=[2, 3], threshold=0.8)
    assert_same_cube(raycd.open_cube(tmp_path / "here.zarr"), lazy)


def test_a_model_beside_the_job_file_is_found_from_anywhere(folder, tmp_path):
    (folder / "beside.py").write_text("from tests.engine.models import Difference as build\n")
    (folder / "own.yaml").write_text(CLEAN + "detector: beside:build\n")
    assert raycd.run(folder / "own.yaml", tmp_path).complete
    assert raycd.open_cube(tmp_path).change.sum() == 12 * 12


def test_plan_shows_the_job_and_writes_nothing(folder):
    before = snapshot(folder)
    plan = ["plan", str(folder / "clean.yaml")]
    text = CliRunner().invoke(app, [*plan, "-o", str(folder / "new.zarr")]).stdout
    facts = json.loads(CliRunner().invoke(app, [*plan, "--json"]).stdout)

    assert "2020-01-01, 2021-06-01" in text
    assert "96 x 96 px of 10 x 10, EPSG:32633" in text
    assert "uint16 x 0.0001 (from 0 to 6.5535)" in text
    assert "1 of 1 blocks left" in text
    assert (facts["blocks_total"], facts["blocks_left"]) == (1, 0)
    assert snapshot(folder) == before


def test_the_page_of_settings_is_up_to_date():
    from docs.make_settings import PAGE, page

    assert PAGE.read_text() == page()


def test_the_command_tells_its_version():
    assert cli("--version").stdout == f"raycd {version('raycd')}\n"
