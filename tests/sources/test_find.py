import os

import numpy as np
import pytest
import xarray as xr

from raycd.core.errors import JobError
from tests.sources.archives import days, find, write, write_all

SIX = ("blue", "green", "red", "nir", "swir16", "swir22")


def test_a_folder_of_band_files_is_scenes(tmp_path):
    for day in ("2020-01-01", "2021-01-01"):
        write_all(tmp_path, *(f"site_{day}_{band}.tif" for band in ("B10", "B2", "B1", "QA")))
    found = find(tmp_path)
    assert days(found) == ["2020-01-01", "2021-01-01"]
    assert found.bands == ("B1", "B2", "B10")
    assert find(*sorted(tmp_path.iterdir())).scenes == found.scenes


@pytest.mark.parametrize("layout", ["{band}/{day}.tif", "{day}/{band}.tif", "{band}_{day}.tif"])
def test_bands_are_found_wherever_their_names_are(tmp_path, layout):
    names = [layout.format(band=b, day=d) for b in ("nir", "red") for d in (2019, 2020)]
    write_all(tmp_path, *names)
    found = find(tmp_path)
    assert (found.bands, days(found)) == (("red", "nir"), ["2019-01-01", "2020-01-01"])


def test_files_of_one_place_that_recur_on_every_date_are_bands(tmp_path):
    write_all(tmp_path, *(f"{y}-01-01_{b}.tif" for b in ("wet", "dry") for y in (2019, 2020)))
    assert find(tmp_path).bands == ("dry", "wet")


def test_tiles_that_are_named_like_bands_are_tiles(tmp_path):
    for column, name in enumerate(["A1", "B1", "B2", "B3"]):
        write(tmp_path / f"2019/{name}.tif", column=column)
    found = find(tmp_path)
    assert [scene.id for scene in found.scenes] == ["A1.tif", "B1.tif", "B2.tif", "B3.tif"]
    assert found.bands == ("band1",)


def test_sidecars_previews_and_earlier_results_are_ignored(tmp_path):
    write_all(tmp_path, "2019.tif", "2020.TIFF", "2019.tif.ovr", "2019.tif.msk", "2020_thumb.tif")
    write(tmp_path / "2021", driver="ENVI")
    write(tmp_path / "2019.png", driver="PNG")
    for name in (".DS_Store", "._2019.tif", "SOURCE.txt", "2019.tfw", "LICENSE", "run.cfg"):
        (tmp_path / name).write_text("words")
    (tmp_path / "notes.json").write_text("{}")
    layers = dict.fromkeys(("change", "quality", "gap", "covered"), ("x", [0]))
    xr.Dataset(layers).to_zarr(tmp_path / "change.zarr", consolidated=False)
    found = find(tmp_path)
    assert [scene.id.rpartition("/")[2] for scene in found.scenes] == [
        "2019.tif",
        "2020.TIFF",
        "2021",
    ]
    assert "LICENSE" in " ".join(found.notes)


@pytest.mark.parametrize("damage", ["empty", "text", "link"])
def test_a_broken_raster_stops_the_job_until_it_is_excluded(tmp_path, damage):
    write_all(tmp_path, "2019-01-01/a.tif", "2020-01-01/a.tif")
    broken = tmp_path / "2021-01-01/a.tif"
    broken.parent.mkdir()
    if damage == "link":
        broken.symlink_to(tmp_path / "nowhere")
    else:
        broken.write_text("" if damage == "empty" else "<html>403</html>")
    with pytest.raises(JobError, match=r"2021-01-01/a\.tif"):
        find(tmp_path)
    for entry in ("2021-01-01/a.tif", "2021*", "2021-01-01", "2021", str(broken)):
        assert len(find(tmp_path, exclude=[entry]).scenes) == 2
    assert len(find(tmp_path, end="2020").scenes) == 2


def test_each_id_excludes_just_its_scene(tmp_path):
    for n, folder in enumerate(["2019-01-01", "east/2019-01-01", "2020-01-01", "2020-01-01/[x]"]):
        write_all(tmp_path / folder, "red.tif", "nir.tif", column=n)
    scenes = find(tmp_path).scenes
    assert len(scenes) == 4
    for scene in scenes:
        assert set(scenes) - set(find(tmp_path, exclude=[scene.id]).scenes) == {scene}


def test_a_glob_does_not_exclude_by_the_folders_above_the_inputs(tmp_path):
    write_all(tmp_path / "bad_weather", "2019.tif", "2020.tif", "2021_bad.tif")
    assert len(find(tmp_path / "bad_weather", exclude=["*bad*"]).scenes) == 2


def test_nothing_to_read_is_an_error(tmp_path):
    for path in (tmp_path, tmp_path / "missing.tif", tmp_path / "*.tif"):
        with pytest.raises(JobError, match=tmp_path.name):
            find(path)
    with pytest.raises(JobError, match="No scenes"):
        find(write(tmp_path / "2019.tif"), start="2020")


def test_version_follows_every_file_of_a_scene(tmp_path):
    *_, last = write_all(tmp_path, "2019_red.tif", "2019_nir.tif", "2020_red.tif", "2020_nir.tif")
    before = find(tmp_path).scenes
    os.utime(last, (0, 1))
    after = find(tmp_path).scenes
    assert [a.version == b.version for a, b in zip(before, after, strict=True)] == [True, False]


def test_named_bands_are_matched_in_any_order(tmp_path):
    write(tmp_path / "2019.tif", names=["Red", "Green", "NIR"])
    write(tmp_path / "2020.tif", names=["nir", "swir16", "red", "green"])
    for bands, indices in [(None, [3, 4, 1]), (["NIR", "red"], [1, 3]), ([3, 1], [1, 3])]:
        found = find(tmp_path, bands=bands)
        assert [band.index for band in found.scenes[1].bands] == indices
    with pytest.raises(JobError, match=r"2019\.tif has no band 'swir16'"):
        find(tmp_path, bands="swir16")


def test_unnamed_bands_are_matched_by_position(tmp_path):
    write(tmp_path / "2019.tif", names=["red", "nir"])
    write(tmp_path / "2020.tif", count=2)
    assert [band.index for band in find(tmp_path, bands="nir").scenes[1].bands] == [2]
    write(tmp_path / "2021.tif", count=3)
    with pytest.raises(JobError, match=r"cannot be matched with those of 2021\.tif"):
        find(tmp_path)
    assert find(tmp_path, bands=[2, 1]).bands == ("nir", "red")


def test_different_bands_are_not_compared(tmp_path):
    with pytest.raises(JobError, match="cannot be matched"):
        find(*write_all(tmp_path, "2019_red.tif", "2020_nir.tif"))


def test_alpha_is_no_band(tmp_path):
    rgba = write(tmp_path / "a.png", 255, count=4, dtype="uint8", driver="PNG")
    rgb = write(tmp_path / "b.png", 255, count=3, dtype="uint8", driver="PNG")
    assert find(rgba, rgb).bands == ("red", "green", "blue")


@pytest.mark.parametrize(
    ("file", "settings", "units"),
    [
        ({"dtype": "uint8"}, {}, (1 / 255, 0, ())),
        ({"dtype": "uint8"}, {"units": "raw"}, (1, 0, ())),
        ({}, {"nodata": 7}, (1, 0, (7,))),
        ({"scale": 0.01}, {"offset": {"2019-01-01": 3}}, (0.01, 3, ())),
        ({"scale": 0.01}, {"scale": 2, "offset": -1}, (2, -1, ())),
    ],
)
def test_units_come_from_the_file_and_then_the_job(tmp_path, file, settings, units):
    band = find(write(tmp_path / "2019.tif", 1, **file), **settings).scenes[0].bands[0]
    assert (band.scale, band.offset, band.fill) == units


@pytest.mark.parametrize("other", [{"dtype": "uint8"}, {"scale": 1e-4}])
def test_mixed_units_stop_the_job(tmp_path, other):
    write(tmp_path / "2019.tif")
    write(tmp_path / "2020.tif", 1, **other)
    with pytest.raises(JobError, match=r"2019\.tif holds integers without a scale"):
        find(tmp_path)
    assert len(find(tmp_path, scale=1).scenes) == 2


def test_the_jobs_mask_is_a_band_or_a_file_and_never_imagery(tmp_path):
    found = find(
        write(tmp_path / "a/2019.tif", count=3), mask={"band": 3, "bits": [2], "margin": 4}
    )
    mask = found.scenes[0].mask
    assert (found.bands, mask.band.index, mask.bits, mask.margin) == (
        ("band1", "band2"),
        3,
        (2,),
        4,
    )

    write(tmp_path / "b/2019-01-01_analytic.tif", count=2)
    haze = write(tmp_path / "b/2019-01-01_haze.tif")
    found = find(tmp_path / "b", mask="haze")
    assert found.bands == ("band1", "band2")
    assert found.scenes[0].mask.band.raster.address == str(haze)
    with pytest.raises(JobError, match="quality band"):
        find(tmp_path / "b", mask="haze", bands="haze")
    with pytest.raises(JobError, match="no band 'haze' for the mask"):
        find(tmp_path / "a", mask="haze")


def test_zarr_stores_take_their_dates_from_their_names(tmp_path):
    image = xr.Dataset({"red": (("y", "x"), np.ones((4, 4)))})
    image.to_zarr(tmp_path / "2023.zarr", zarr_format=3, consolidated=False)
    image.to_zarr(tmp_path / "2019", zarr_format=2)
    for inputs in ([tmp_path], [tmp_path / "2023.zarr", tmp_path / "2019"]):
        assert days(find(*inputs)) == ["2019-01-01", "2023-01-01"]
    assert days(find(image, image)) == ["0", "1"]


def test_real_pairs_need_no_options(data):
    taizhou = find(*(data / "landsat-pairs/Taizhou" / name for name in ("2000TM", "2003TM")))
    assert (days(taizhou), len(taizhou.bands)) == (["2000-01-01", "2003-01-01"], 6)
    levir = find(*(data / "levir-cd-256" / side / "test_2_0000_0512.png" for side in "AB"))
    assert (days(levir), levir.bands) == (["0", "1"], ("red", "green", "blue"))
    assert find(data / "oscd/paris/imgs_1", data / "oscd/paris/imgs_2").bands == SIX
    for path in (data / "geotiff-fixtures").glob("*/*.tif"):
        assert days(find(path, path)) == ["0", "1"]


def test_numbered_files_of_one_footprint_are_bands(tmp_path):
    write_all(tmp_path, *(f"{y}-06-01/{n}.tif" for y in (2019, 2023) for n in (1, 2, 10)))
    found = find(tmp_path)
    assert (found.bands, len(found.scenes)) == (("band1", "band2", "band10"), 2)
    assert found.scenes[1].bands[2].raster.address == str(tmp_path / "2023-06-01/10.tif")


def test_numbered_files_of_a_year_may_be_months_and_are_not_joined(tmp_path):
    write_all(tmp_path, *(f"{y}/{n}.tif" for y in (2019, 2023) for n in ("01", "02")))
    with pytest.raises(JobError, match="same place"):
        find(tmp_path)


@pytest.mark.parametrize("layout", ["{day}/{kind}.tif", "{kind}_{day}.tif", "{kind}/{day}.tif"])
def test_two_pictures_of_each_date_are_refused(tmp_path, layout):
    for day in ("2019-06-01", "2023-06-01"):
        for kind in ("falsecolor", "image"):
            write(tmp_path / layout.format(day=day, kind=kind), count=3)
    with pytest.raises(JobError, match=r"falsecolor.*exclude"):
        find(tmp_path)
    assert len(find(tmp_path, exclude=["falsecolor*"]).scenes) == 2


@pytest.mark.parametrize("count", [1, 3])
def test_scenes_of_one_day_that_times_tell_apart_are_a_mosaic(tmp_path, count):
    names = [f"{y}-06-01_{time}.tif" for y in (2019, 2023) for time in ("0900", "1500")]
    write_all(tmp_path, *names, count=count)
    assert days(find(tmp_path)) == ["2019-06-01"] * 2 + ["2023-06-01"] * 2


def test_floats_against_bare_integers_are_noted(tmp_path):
    write(tmp_path / "2019.tif", 0.1, dtype="float32")
    write(tmp_path / "2020.tif")
    assert "2019.tif holds floats but 2020.tif holds integers" in find(tmp_path).notes[0]


def test_undated_mosaics_in_one_folder_are_not_bands(tmp_path):
    for column in (0, 1):
        write_all(tmp_path, f"old/{column}.tif", f"new/{column}.tif", column=column)
    with pytest.raises(JobError, match="no dates tell them apart"):
        find(tmp_path)
