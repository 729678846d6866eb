import datetime as dt
import json

import numpy as np
import pytest
import xarray as xr

import raycd
from raycd.core.errors import JobError
from raycd.job import Job
from raycd.sources.lazy import open_stack
from tests.archives import write_tiff
from tests.sources.archives import days, find, write, write_all

SIX = ("blue", "green", "red", "nir", "swir16", "swir22")


def units(found):
    return [(scene.bands[0].scale, scene.bands[0].offset) for scene in found.scenes]


def safe(folder, day, baseline, made="20230101T000000", strip="102000", added=0):
    """A Level-2A product as it is downloaded, of reflectance 0.05."""
    time = f"{day}T101559"
    root = folder / f"S2A_MSIL2A_{time}_N{baseline}_R065_T32TMR_{made}.SAFE"
    granule = root / f"GRANULE/L2A_T32TMR_A025000_{day}T{strip}"
    layers = {10: "B02 B03 B04 B08 TCI AOT", 20: "B02 B8A B11 B12 SCL", 60: "B01 B02 SCL"}
    for size, bands in layers.items():
        for band in bands.split():
            path = granule / f"IMG_DATA/R{size}m/T32TMR_{time}_{band}_{size}m.tif"
            write(path, 4 if band == "SCL" else 500 + added)
    write(granule / "QI_DATA/MSK_CLDPRB_20m.tif")
    return root


def sentinel(folder, *days_, **settings):
    for day in days_:
        bands = ("B03", "B04", "B08", "SCL")
        write_all(folder, *(f"T32TMR_{day}T101559_{band}.tif" for band in bands), **settings)
    return folder


def landsat(folder, id, bands, **settings):
    write_all(folder / id, *(f"{id}_{band}.TIF" for band in bands.split()), **settings)
    return folder / id


def test_safe_folders_get_their_finest_bands_and_the_offset_of_their_baseline(tmp_path):
    safe(tmp_path, "20190601", "0500")  # reprocessed
    safe(tmp_path, "20211201", "0301")
    found = find(tmp_path)
    assert (found.bands, units(found)) == (SIX, [(1e-4, -0.1), (1e-4, 0)])
    scene = found.scenes[0]
    assert scene.bands[0].raster.address.endswith("B02_10m.tif")
    assert scene.mask.band.raster.address.endswith("SCL_20m.tif")
    assert (scene.mask.values, scene.mask.fill_values) == ((1, 3, 8, 9, 10, 11), (0,))
    assert find(tmp_path, mask="none").scenes[0].mask is None
    assert find(tmp_path, mask="scl").scenes[0].mask == scene.mask


def test_the_products_metadata_tells_the_offset_when_names_do_not(tmp_path):
    sentinel(tmp_path / "a", "20190601")
    (tmp_path / "a/MTD_MSIL2A.xml").write_text(
        "<n1><PROCESSING_BASELINE>05.00</PROCESSING_BASELINE>"
        '<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET></n1>'
    )
    assert units(find(tmp_path)) == units(find(tmp_path / "a/*.tif")) == [(1e-4, -0.1)]


def test_a_reprocessed_copy_replaces_the_old_but_a_split_pass_is_mosaicked(tmp_path):
    safe(tmp_path, "20190601", "0212", made="20190601T120000")
    new = safe(tmp_path, "20190601", "0500", strip="102002")
    rest = safe(tmp_path, "20190601", "0212", made="20190601T130000", strip="102600")
    found = find(tmp_path)
    assert [scene.address.partition("/GRANULE")[0] for scene in found.scenes] == [
        str(new),
        str(rest),
    ]


def test_an_unknown_offset_stops_only_a_stack_that_may_differ_in_it(tmp_path):
    sentinel(tmp_path, "20200601", "20210601", "20220601", "20230601")
    assert units(find(tmp_path, end="2021")) == [(1e-4, 0)] * 2
    assert units(find(tmp_path, start="2022")) == [(1e-4, -0.1)] * 2
    with pytest.raises(JobError, match="Set offset"):
        find(tmp_path)
    assert units(find(tmp_path, offset=0)) == [(1e-4, 0)] * 4
    by_date = find(tmp_path, offset={"2022-06-01": -0.1, "2023-06-01": 0})
    assert [offset for _, offset in units(by_date)] == [0, 0, -0.1, 0]
    with pytest.raises(JobError, match="no scene is of that date"):
        find(tmp_path, offset={"2022-06-02": -0.1})
    with pytest.raises(JobError, match="far outside reflectance"):
        find(tmp_path, offset=-1000)


@pytest.mark.parametrize("damage", ["deleted", "emptied"])
@pytest.mark.parametrize(
    ("band", "waiver"), [("QA_PIXEL", {"mask": "none"}), ("SR_B5", {"bands": "red"})]
)
def test_a_scene_that_has_lost_a_layer_stops_the_job_by_its_id(tmp_path, band, waiver, damage):
    ids = [f"LC08_L2SP_035032_{year}0601_20230901_02_T1" for year in (2020, 2021, 2022)]
    for id in ids:
        landsat(tmp_path, id, "SR_B4 SR_B5 QA_PIXEL")
    path = tmp_path / ids[1] / f"{ids[1]}_{band}.TIF"
    if damage == "deleted":
        path.unlink()
        assert len(find(tmp_path, **waiver).scenes) == 3
    else:
        path.write_bytes(b"")
    with pytest.raises(JobError, match=rf"{ids[1]}(,| lacks|\.$)"):
        find(tmp_path)
    found = find(tmp_path, exclude=ids[1])
    assert (found.bands, days(found)) == (("red", "nir"), ["2020-06-01", "2022-06-01"])


def test_a_lost_mask_is_noticed_where_it_alone_told_the_sensor(tmp_path):
    sentinel(tmp_path, "20200601", "20210601")
    (tmp_path / "T32TMR_20210601T101559_SCL.tif").unlink()
    with pytest.raises(JobError, match=r"\(SCL\) is missing from T32TMR_20210601T101559"):
        find(tmp_path)


def test_converted_bands_are_not_scaled_again(tmp_path):
    assert units(find(sentinel(tmp_path, "20230601", dtype="float32"))) == [(1, 0)]


def test_the_job_names_or_refuses_a_sensor(tmp_path):
    write_all(tmp_path, "2020_B2.tif", "2020_B3.tif")
    assert find(tmp_path).scenes[0].sensor is None
    assert find(tmp_path, sensor="Sentinel-2-L2A").bands == ("blue", "green")
    assert units(find(sentinel(tmp_path / "s2", "20230601"), sensor="none")) == [(1, 0)]
    with pytest.raises(JobError, match="Choose from"):
        find(tmp_path / "s2", sensor="spot")


def test_landsat_satellites_are_matched_by_colour_not_by_number(tmp_path):
    bands = "SR_B1 SR_B2 SR_B3 SR_B4 SR_B5 SR_B7 QA_PIXEL ST_QA"
    landsat(tmp_path, "LT05_L2SP_035032_20000601_20200901_02_T1", bands + " ST_B6")
    landsat(tmp_path, "LC08_L2SP_035032_20200601_20200610_02_RT", bands + " SR_B6")
    landsat(tmp_path, "LC08_L2SP_035032_20200601_20200901_02_T1", bands + " SR_B6")
    found = find(tmp_path)
    assert (found.bands, units(found)) == (SIX, [(2.75e-5, -0.2)] * 2)
    assert [scene.bands[2].name for scene in found.scenes] == ["SR_B3", "SR_B4"]
    assert found.scenes[1].id.endswith("_T1")
    with pytest.raises(JobError, match="nir or red"):
        find(tmp_path, bands="B4")


def test_level_1_landsat_takes_its_gains_and_its_solar_day_from_the_mtl(tmp_path):
    id = "LT05_L1TP_073087_20000601_20161217_01_T1"
    folder = landsat(tmp_path, id, "B3 BQA", values=50, dtype="uint8")
    (folder / f"{id}_MTL.txt").write_text(
        'DATE_ACQUIRED = 2000-06-01\nSCENE_CENTER_TIME = "21:45:10.1230190Z"\n'
        "CORNER_UL_LON_PRODUCT = 174.2\nSUN_ELEVATION = 30.0\n"
        "REFLECTANCE_MULT_BAND_3 = 2.0E-03\nREFLECTANCE_ADD_BAND_3 = -0.004\n"
    )
    found = find(tmp_path)
    assert (days(found), units(found)[0]) == (["2000-06-02"], pytest.approx((0.004, -0.008)))
    landsat(tmp_path, "LC08_L2SP_073087_20200601_20200901_02_T1", "SR_B4 QA_PIXEL")
    with pytest.raises(JobError, match=r"top-of-atmosphere reflectance but .* surface reflectance"):
        find(tmp_path)


def test_naip_keeps_the_infrared_band_that_its_files_call_alpha(tmp_path):
    write(tmp_path / "m_3807708_ne_18_060_20180612_20190211.tif", 9, count=4, dtype="uint8")
    found = find(tmp_path)
    assert (found.bands, days(found)) == (("blue", "green", "red", "nir"), ["2018-06-12"])


def test_naip_has_data_where_its_infrared_is_zero_also_without_that_band(tmp_path):
    pixels = np.full((4, 8, 8), 51, np.uint8)
    pixels[3] = 0
    path = tmp_path / "m_3807708_ne_18_060_20180612_20190211.tif"
    write_tiff(path, pixels, photometric="rgb", alpha="yes")
    np.testing.assert_allclose(raycd.open_stack(path, bands="red,green,blue"), 0.2, rtol=1e-6)


def stack(names, dtype, times=("2021-06-01", "2022-06-01"), **coords):
    shape = (len(times), len(names), 2, 2)
    coords = {"time": np.array(times, "M8[ns]"), "band": names, **coords}
    return xr.DataArray(np.ones(shape, dtype), coords, ("time", "band", "y", "x"))


def test_arrays_are_recognised_by_their_bands():
    found = find(stack(["red", "nir08", "qa_pixel"], "uint16").to_dataset("band"))
    assert (found.bands, units(found)) == (("red", "nir"), [(2.75e-5, -0.2)] * 2)
    with pytest.raises(JobError, match="Set offset"):
        find(stack(["B04", "B08", "SCL"], "uint16"))


def test_stackstac_floats_follow_the_baseline_unless_it_has_rescaled_them():
    baselines = {"s2:processing_baseline": ("time", ["03.01", "05.00"])}
    array = stack(["B04", "B08", "SCL"], "float64", **baselines).assign_attrs(spec="")
    assert units(find(array)) == [(1e-4, 0), (1e-4, -0.1)]
    assert units(find(array.assign_coords({"raster:bands": None}))) == [(1, 0)] * 2


@pytest.mark.parametrize(
    ("folder", "dates", "first", "sensor", "mask", "scale"),
    [
        ("s2-l2a-barbellino", 2, "2017-07-03", "sentinel-2-l2a", "SCL", (1e-4, 0)),
        ("landsat8-ny-2018", 17, "2018-01-06", "landsat-c1-l1", "BQA", (2e-5, -0.1)),
        ("landsat-c2l2-scene", 1, "2019-12-01", "landsat-c2-l2", "QA_PIXEL", (2.75e-5, -0.2)),
        ("landsat-p035r032-series", 447, "1984-04-17", "landsat", "Fmask", (1e-4, 0)),
    ],
)
def test_real_archives_need_no_options(data, folder, dates, first, sensor, mask, scale):
    found = find(data / folder)
    assert (found.bands, len(set(days(found))), days(found)[0]) == (SIX, dates, first)
    assert {(scene.sensor, scene.mask.band.name) for scene in found.scenes} == {(sensor, mask)}
    assert set(units(found)) == {scale}


def test_the_slovenian_series_has_68_scenes_on_67_days(data):
    patch = data / "s2-slovenia-series/TestEOPatch"
    times = np.array(json.loads((patch / "timestamps.json").read_text()), "M8[ns]")
    layers = {"NDVI": "data", "CLP": "data", "CLM": "mask", "IS_VALID": "mask", "IS_DATA": "mask"}
    series = xr.Dataset(
        {
            name: (("time", "y", "x"), np.load(patch / folder / f"{name}.npy")[..., 0])
            for name, folder in layers.items()
        },
        {"time": times},
    )
    found = find(series)
    assert (found.bands, len(found.scenes), len(set(days(found)))) == (("NDVI",), 68, 67)
    assert (found.scenes[0].day, found.scenes[0].mask.band.name) == (dt.date(2015, 7, 11), "CLM")


def test_the_same_reflectance_reads_the_same_under_either_baseline(tmp_path):
    safe(tmp_path, "20211201", "0301")
    safe(tmp_path, "20220601", "0500", added=1000)
    pixels = open_stack(Job.of({"inputs": tmp_path})).values
    assert pixels.shape == (2, 6, 8, 8)
    np.testing.assert_allclose(pixels, 0.05, atol=1e-6)


def test_real_fill_and_cloud_are_masked(data):
    stack = open_stack(Job.of({"inputs": data / "landsat-c2l2-scene", "bands": "red"})).compute()
    red, cloud = stack.values[0, 0], stack["cloud"].values[0]
    assert 0.6 < cloud.mean() < 0.7  # of a frame that is 31% fill and 81% cloudy within
    clear = red[np.isfinite(red) & ~cloud]
    assert 0 < np.median(clear) < 0.1
