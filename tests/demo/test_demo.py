import re

import pytest
import rasterio
from PIL import Image

import raycd
from raycd.demo import JOB, demo
from raycd.demo.landscape import QUARRY, QUARRY_DATE, SIZE
from tests.archives import cli


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """The demo's folder, and what the command printed."""
    folder = tmp_path_factory.mktemp("demo")
    (folder / "notes.txt").write_text("mine")
    run = cli("demo", folder)
    assert run.returncode == 0, run.stderr
    return folder, run.stdout


def assert_shows_its_result(folder, printed):
    assert float(re.search(r"F1 ([\d.]+)", printed)[1]) > 0.98
    assert (folder / "notes.txt").read_text() == "mine"
    with Image.open(folder / "change.png") as picture:
        assert "Synthetic" in picture.text["Title"]
    assert printed.rstrip().endswith(str(folder / "report.html"))
    assert (folder / "report.html").read_text().count('class="picture swipe"') == 12


def test_demo_finds_the_synthetic_changes_on_ray(first_run):
    folder, printed = first_run
    assert_shows_its_result(folder, printed)

    # The quarry opens under a cloud, and is reported once, on the next date.
    column, row = (int(fraction * SIZE) for fraction in QUARRY)
    with rasterio.open(folder / "truth.tif") as file:
        truth = file.read()[:, row, column]
    found = raycd.open_cube(folder / "change.zarr").change[:, row, column].fillna(255)
    assert found.values.tolist() == truth.tolist()
    assert truth[QUARRY_DATE - 1 :].tolist() == [255, 1, 0, 0]


def test_demo_can_be_repeated_in_its_own_folder(first_run, monkeypatch, capsys):
    folder, _ = first_run
    with rasterio.open(folder / "truth.tif") as file:
        truth = file.read()
    # Scenes that are written anew would be computed anew, which the first run has shown.
    monkeypatch.setattr("raycd.demo.write_archive", lambda *_: truth)
    assert demo(folder) == 0
    assert_shows_its_result(folder, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("job.yaml", JOB + "threshold: 0.7\n"),
        ("change.png", "mine"),
        ("report.html", "mine"),
        ("truth.tif", "mine"),
        ("archive/synthetic_2024-05-04.tif", "mine"),
        ("archive", "a file"),
    ],
)
def test_demo_leaves_other_peoples_files_alone(tmp_path, name, content):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    with pytest.raises(raycd.JobError, match=re.escape(name)):
        demo(tmp_path)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    assert path.read_text() == content
