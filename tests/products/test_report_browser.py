"""The page at work in headless Chromium, where it may log nothing and ask for nothing."""

import io
import shutil

import numpy as np
import pytest
from affine import Affine
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import raycd
from tests.archives import write_series, write_tiff
from tests.engine.test_faults import JOB, MODEL, corrupt
from tests.needs import need
from tests.products.cubes import make_cube, run_on


@pytest.fixture(scope="module")
def browser():
    need(chromium := shutil.which("chromium"), "chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    pages, troubles = [], []

    def visit(path, width=1200, **options):
        page = browser.new_page(viewport={"width": width, "height": 900}, **options)
        pages.append(page)
        page.on("console", lambda message: troubles.append(message.text))
        page.on("pageerror", troubles.append)
        page.on("request", lambda asked: asked.url == path.as_uri() or troubles.append(asked.url))
        page.goto(path.as_uri())
        expect(page.locator("#map[data-shows]")).to_be_visible()
        return page

    yield visit
    for page in pages:
        page.close()
    assert not troubles


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    raycd.run(write_series(folder / "in"), folder / "cube", engine="local")
    return report(folder / "cube")


def report(cube, **settings):
    raycd.report(cube, path := cube.parent / "report.html", **settings)
    return path


def seen(locator):
    return np.array(Image.open(io.BytesIO(locator.screenshot())).convert("RGB"), int)


def red(page):
    """Where the map shows change."""
    pixels = seen(page.locator("#map"))
    return pixels[..., 0] - pixels[..., 1:].max(axis=-1) > 100


def test_the_slider_shows_each_dates_change_where_it_is(visit, series):
    page = visit(series)
    page.uncheck("#show-imagery")
    changed = raycd.open_cube(series.parent / "cube").change.values == 1
    shown = {"2020-01-31": changed[2], "2020-01-21": changed[1], "2020-01-11": changed[0]}
    for label, expected in {"All dates": changed.any(axis=0), **shown}.items():
        expect(page.locator("#map")).to_have_attribute("data-shows", label)
        box = page.locator("#map").bounding_box()
        side, found = min(box["width"], box["height"]), red(page)
        rows, columns = (
            ((np.arange(96) + 0.5) * side / 96 + (length - side) / 2).astype(int)
            for length in found.shape
        )
        found = found[np.ix_(rows, columns)]
        assert (found & expected).sum() > 0.7 * (found | expected).sum()
        page.press("#date", "ArrowLeft")
    expect(page.locator("#map-note")).to_contain_text("starting point")

    page.locator("#changed-chart .bar").nth(1).click()
    expect(page.locator("#map")).to_have_attribute("data-shows", "2020-01-21")
    page.locator("#shift-date").fill("2")
    expect(page.locator("output[for=shift-date]")).to_have_text("2020-01-31")


def test_the_swipe_follows_the_mouse_and_the_keys(visit, series):
    page = visit(series)
    swipe = page.locator(".swipe").first
    swipe.click(position={"x": 3, "y": 100})
    after = seen(swipe)
    box = swipe.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] + 50, box["y"] + 100)
    page.mouse.up()
    assert (after - seen(swipe)).mean(axis=-1).max() > 100  # a bright square has come
    page.keyboard.press("Home")
    assert np.quantile(abs(after - seen(swipe)), 0.9) == 0


def test_the_map_zooms_by_button_key_wheel_and_link(visit, series):
    page = visit(series)

    def metres_a_pixel():
        scale = page.locator("#scale")
        return float(scale.inner_text().removesuffix(" m")) / scale.bounding_box()["width"]

    whole = metres_a_pixel()
    page.click("#zoom-in")
    assert metres_a_pixel() == pytest.approx(whole / 2, rel=0.01)
    page.press("#map", "0")
    assert metres_a_pixel() == whole
    page.hover("#map")
    page.mouse.wheel(0, -100)
    expect(page.locator("#map")).to_have_class("zoomed")
    page.get_by_text("Show on map").nth(1).click()
    expect(page.locator("#map")).to_be_focused()
    found = red(page)
    assert found[len(found) // 2, found.shape[1] // 2] and found.mean() > 0.08


def test_on_a_phone_it_fits_and_fingers_work(visit, series):
    page = visit(series, 360, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    session = page.context.new_cdp_session(page)

    def touch(selector, *paths):
        page.locator(selector).first.scroll_into_view_if_needed()
        box = page.locator(selector).first.bounding_box()
        y = box["y"] + box["height"] / 2
        for n, places in enumerate([*zip(*paths, strict=True), ()]):
            kind = "touchEnd" if not places else "touchMove" if n else "touchStart"
            points = [{"x": box["x"] + at * box["width"], "y": y} for at in places]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    touch("#map", (0.45, 0.35, 0.2), (0.55, 0.65, 0.8))
    expect(page.locator("#map")).to_have_class("zoomed")
    touch(".swipe", (0.5, 0.7, 0.9))
    expect(page.locator(".swipe input").first).to_have_value("90")


def test_single_pixels_stay_visible_and_north_stays_up(visit, tmp_path):
    pixels = np.zeros((2, 1, 1500, 2500), np.float32)
    pixels[1, 0, 1101, 301::200] = 1
    south_up = Affine(10, 0, 500_000, 0, 10, 4_000_000)
    for year, date in enumerate(pixels, 2020):
        write_tiff(tmp_path / f"in/{year}.tif", date, south_up, blockxsize=512, blockysize=512)
    cube = run_on(tmp_path / "in", tmp_path / "cube")
    page = visit(report(cube), 420)
    page.add_style_tag(content=".zoom, .switches { display: none }")
    found = red(page)
    assert (np.diff(found.any(axis=0).astype(int)) == 1).sum() == 11
    assert found[: len(found) // 2].sum() == found.sum()


def test_names_with_markup_stay_text(visit, tmp_path):
    name = "=1+1 <b id=x>'\"&amp;{{ 7 }}<!--<script>"
    files = write_series(tmp_path / "<" / f"script>{name}")
    corrupt(files[2], (1, 1))
    raycd.run(files, tmp_path / name, detector=MODEL, retries=0, **JOB)
    page = visit(report(tmp_path / name, allow_incomplete=True))
    assert page.inner_text("h1") == name and page.title().startswith(name)
    for selector in (".failures", "#trouble"):
        assert f"</script>{name}" in page.inner_text(selector)
    assert "</script>=1+1 <b id=x>" in " ".join(page.inner_text(".job").split())
    assert (page.locator("#x").count(), page.locator("script").count()) == (0, 2)


@pytest.mark.parametrize(
    ("confidence", "settings", "words"),
    [
        (np.zeros((2, 32, 32)), {}, "No change was found."),
        (np.full((1, 1, 700), np.nan), {"align": "auto"}, "100.0%"),
        (np.ones((2, 32, 32)), {"model_output": "values"}, "values, not change"),
    ],
)
def test_a_cube_with_no_change_to_show_has_a_working_page(
    visit, tmp_path, confidence, settings, words
):
    page = visit(report(make_cube(tmp_path / "cube", confidence, block=1024, **settings)))
    assert words in page.inner_text("main")
    assert not red(page).any()
