"""The manual's examples: the first page's are run, and those of the others are checked."""

import ast
import inspect
import re
import shlex

import geopandas
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import raycd
from raycd.cli import app
from raycd.job import EXPORT_SETTINGS, Job
from raycd.jobfile import parse
from raycd.products.request import Export
from raycd.training.config import Config
from raycd.training.request import Request
from tests.archives import ROOT, TRANSFORM, write_tiff
from tests.test_examples import BOX, SIDE, api, before_and_after, stac_item  # noqa: F401
from tests.training.test_train import write_pairs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(text, language):
    return [
        code for kind, code in re.findall(r"```(\w*)\n(.*?)```", text, re.S) if kind == language
    ]


def commands(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("raycd ")]


def section(number):
    return (ROOT / "docs/getting-started.md").read_text().split("\n## ")[number]


def follow(text):
    for command in commands(text):
        done = CliRunner().invoke(app, command, catch_exceptions=False)
        assert done.exit_code == 0, command
    return done.stdout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_two_photos_to_polygons(folder):
    for name, pixels in zip(("2019", "2023"), before_and_after(), strict=True):
        write_tiff(f"{name}.tif", (pixels // 40).astype("u1"), TRANSFORM @ TRANSFORM.scale(0.05))
    follow(section(1))
    assert geopandas.read_file("changes.gpkg").area_m2.sum() == pytest.approx(24**2, rel=0.1)
    assert (folder / "report.html").exists()


def test_a_series_that_grows(folder, api, s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    bucket, (job,) = s3.bucket(), blocks(section(2), "yaml")
    job = re.sub(r"https:\S+", api.url, job).replace("s3://my-bucket", bucket)
    (folder / "forest.yaml").write_text(re.sub(r"aoi: .*", f"aoi: {list(BOX)}", job))
    before, after = before_and_after(4)
    for day, bands in ("20240610", before), ("20240620", before + 5), ("20240630", after):
        names, assets = ("red", "nir", "swir16", "swir22", "scl"), {}
        for name, pixels in zip(names, (*bands, np.full((SIDE, SIDE), 5, "u1")), strict=True):
            assets[name] = {"href": f"{bucket}/{day}/{name}.tif"}
            s3.fs.put_file(write_tiff("band.tif", pixels[None]), assets[name]["href"])
        id, baseline = f"S2B_T33SWV_{day}T100000_L2A", {"s2:processing_baseline": "05.10"}
        api.items.append(stac_item(id, "sentinel-2-c1-l2a", day, assets, **baseline))
        if len(api.items) > 1:
            follow(section(2))
            s3.fs.get_file(f"{bucket}/changes.parquet", "changes.parquet")
            assert len(geopandas.read_parquet("changes.parquet")) == len(api.items) - 2


def test_training(folder):
    write_pairs(folder / "labelled"), write_pairs(folder / "held-out", [7])
    assert "F1" in follow(section(3).replace("--max-minutes 20", "--epochs 1 --window 32"))


@each_page
def test_commands_have_the_options_that_are_shown(page):
    group = typer.main.get_command(app)
    for name, *arguments in commands(page.read_text()):
        arguments = arguments[: arguments.index("&&")] if "&&" in arguments else arguments
        assert group.commands[name].make_context(name, arguments)


@each_page
def test_settings_are_valid(page):
    for code in blocks(page.read_text(), "yaml"):
        keys = re.findall(r"^(\w+):", code, re.M)
        for part in code.splitlines() if len(set(keys)) < len(keys) else [code]:  # alternatives
            given = parse(part, page.name)
            assert Config.of(given) if "model" in given else Job.of({"inputs": "any"} | given)


@each_page
def test_python_calls_functions_and_keywords_that_exist(page):
    settings = {*Job.model_fields, *Export.model_fields, *Config.model_fields, *EXPORT_SETTINGS}
    for node in ast.walk(ast.parse("".join(blocks(page.read_text(), "python")))):
        if isinstance(node, ast.Call) and re.fullmatch(r"raycd\.\w+", ast.unparse(node.func)):
            own = inspect.signature(getattr(raycd, node.func.attr)).parameters
            assert {word.arg for word in node.keywords} <= {*own, *settings, *Request.model_fields}


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
