"""A scene's version covers every file that is read."""

import datetime as dt
import json
import os
import zipfile

import numpy as np
import pystac
import pytest
import rasterio
import rasterio.shutil

import raycd
from tests.archives import assert_same_cube, write_series
from tests.sources.rasters import noise, north_up, stack_of, whole, write

PIXELS = noise(3, 32, 32, dtype="uint8")
NODATA_PAM = (
    '<PAMDataset><PAMRasterBand band="1"><NoDataValue>7</NoDataValue></PAMRasterBand></PAMDataset>'
)


def get_version(path, **settings):
    return stack_of(path, **settings).dates[0].scenes[0].scene.version


def write_mask_sidecar(path, masked_row_count):
    """Write `path`.msk without modifying `path`."""
    with rasterio.open(path) as dataset:
        pixels = dataset.read()
    mask = np.indices(pixels.shape[1:])[0] >= masked_row_count
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        copy = write(path.with_name(".copy.tif"), pixels, mask=mask)
    copy.with_name(".copy.tif.msk").replace(f"{path}.msk")
    copy.unlink()


def write_vrt(path, source, mask_source=None):
    def format_source(name):
        relative = int(not str(name).startswith(("/", "vrt:")))
        return (
            f'<SimpleSource><SourceFilename relativeToVRT="{relative}">{name}</SourceFilename>'
            "<SourceBand>1</SourceBand></SimpleSource>"
        )

    band = '<VRTRasterBand dataType="Byte">{}</VRTRasterBand>'
    mask = f"<MaskBand>{band.format(format_source(mask_source))}</MaskBand>" if mask_source else ""
    path.write_text(
        '<VRTDataset rasterXSize="32" rasterYSize="32"><SRS>EPSG:32633</SRS>'
        f"<GeoTransform>{', '.join(map(str, north_up().to_gdal()))}</GeoTransform>"
        f"{band.format(format_source(source))}{mask}</VRTDataset>"
    )
    return path


def test_updated_cube_equals_a_fresh_one_after_a_source_and_a_mask_change(tmp_path):
    sources = write_series(tmp_path / "raw", count=3, height=48, width=48)
    (tmp_path / "in").mkdir()
    for source in sources:
        rasterio.shutil.copy(source, tmp_path / f"in/{source.stem}.vrt", driver="VRT")
    job = {"engine": "local", "align": "none"}
    raycd.run(tmp_path / "in", tmp_path / "cube", **job)
    assert raycd.run(tmp_path / "in", tmp_path / "cube", **job).blocks_computed == 0

    with rasterio.open(sources[-1], "r+") as dataset:
        dataset.write(np.full((3, 10, 10), 9000, "uint16"), window=((0, 10), (0, 10)))
    assert raycd.run(tmp_path / "in", tmp_path / "cube", **job).blocks_computed == 1
    assert_same_cube(raycd.open_cube(tmp_path / "cube"), raycd.detect(tmp_path / "in", **job))


@pytest.mark.parametrize("suffix", [".msk", ".aux.xml", ".ovr"])
def test_version_follows_a_sidecar(tmp_path, suffix):
    path = write(tmp_path / "a.tif", PIXELS)
    sidecar, versions = tmp_path / f"a.tif{suffix}", [get_version(path)]
    for value in (4, 8):
        if suffix == ".msk":
            write_mask_sidecar(path, value)
        elif suffix == ".ovr":
            write(sidecar, PIXELS[:, ::value, ::value], driver="GTiff")
        else:
            sidecar.write_text(NODATA_PAM.replace("7", str(value)))
        versions.append(get_version(path))
    assert len(set(versions)) == 3
    sidecar.unlink()
    assert get_version(path) == versions[0]


@pytest.mark.parametrize(
    ("name", "profile", "sidecar_name"),
    [("a.png", {"worldfile": "YES"}, "a.wld"), ("a.img", {"driver": "ENVI"}, "a.hdr")],
)
def test_version_follows_a_world_file_or_header(tmp_path, name, profile, sidecar_name):
    path, sidecar = write(tmp_path / name, PIXELS, **profile), tmp_path / sidecar_name
    version = get_version(path)
    sidecar.write_text(sidecar.read_text().replace("50000", "60000", 1))
    assert get_version(path) != version


def test_version_ignores_cached_statistics_and_vendor_metadata(tmp_path):
    path = write(tmp_path / "a.tif", PIXELS)
    version = get_version(path)
    with rasterio.open(path) as dataset:
        dataset.stats()
    assert (tmp_path / "a.tif.aux.xml").exists()
    (tmp_path / "a.IMD").write_text("version = 1;\nEND;\n")
    assert get_version(path) == version


@pytest.mark.parametrize(
    "source", ["a.tif", "inner.vrt", "GTIFF_DIR:1:a.tif", "vrt://{directory}/a.tif?bands=2"]
)
def test_vrt_version_follows_its_source_and_that_sources_mask(tmp_path, source):
    path = write(tmp_path / "a.tif", PIXELS)
    write_vrt(tmp_path / "inner.vrt", "a.tif")
    vrt = write_vrt(tmp_path / "scene.vrt", source.format(directory=tmp_path))
    versions = [get_version(vrt)]
    write(path, PIXELS + 1)
    versions.append(get_version(vrt))
    write_mask_sidecar(path, 4)
    assert len({*versions, get_version(vrt)}) == 3


def test_vrt_version_follows_its_mask_source(tmp_path):
    write(tmp_path / "a.tif", PIXELS)
    write(tmp_path / "mask.tif", PIXELS)
    vrt = write_vrt(tmp_path / "scene.vrt", "a.tif", mask_source="mask.tif")
    version = get_version(vrt)
    write(tmp_path / "mask.tif", PIXELS // 128)
    assert get_version(vrt) != version


def test_vrt_version_follows_an_archive(tmp_path):
    vrt, versions = write_vrt(tmp_path / "scene.vrt", f"/vsizip/{tmp_path}/a.zip/a.tif"), set()
    for offset in (0, 1):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.write(write(tmp_path / "a.tif", PIXELS + offset), "a.tif")
        versions.add(get_version(vrt))
    assert len(versions) == 2


def test_vrt_with_a_missing_source_is_refused(tmp_path):
    with pytest.raises(raycd.JobError, match=r"scene\.vrt .*missing\.tif"):
        get_version(write_vrt(tmp_path / "scene.vrt", "missing.tif"))


def test_version_follows_the_target_of_a_symlink(tmp_path):
    target = write(tmp_path / "a.tif", PIXELS)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tif").symlink_to(target)
    os.utime(tmp_path / "in/a.tif", (10**9, 10**9), follow_symlinks=False)
    version = get_version(tmp_path / "in")
    write(target, PIXELS + 1)
    assert get_version(tmp_path / "in") != version


def make_item(href):
    item = pystac.Item("scene", None, None, dt.datetime(2020, 1, 1), {})
    item.add_asset("image", pystac.Asset(href, media_type="image/tiff"))
    return item.to_dict(include_self_link=False)


def test_stac_item_version_follows_a_local_sidecar(tmp_path):
    path = write(tmp_path / "a.tif", PIXELS)
    version = get_version(make_item(str(path)))
    write_mask_sidecar(path, 4)
    assert get_version(make_item(str(path))) != version


@pytest.mark.parametrize("name", ["a.tif", "scene.vrt", ""], ids=["file", "vrt", "stac"])
def test_version_follows_dependencies_in_a_bucket(s3, tmp_path, name):
    bucket, storage = s3.bucket(), {"endpoint": s3.endpoint}
    path = write(tmp_path / "a.tif", PIXELS)
    s3.fs.pipe(f"{bucket}/a.tif", path.read_bytes())
    if name:
        s3.fs.pipe(f"{bucket}/scene.vrt", write_vrt(tmp_path / "scene.vrt", "a.tif").read_bytes())
    else:
        s3.fs.pipe(f"{bucket}/item.json", json.dumps(make_item("a.tif")).encode())
    versions = [get_version(f"{bucket}/{name}", input_storage=storage)]
    for masked_row_count in (4, 8):
        write_mask_sidecar(path, masked_row_count)
        s3.fs.pipe(f"{bucket}/a.tif.msk", (tmp_path / "a.tif.msk").read_bytes())
        versions.append(get_version(f"{bucket}/{name}", input_storage=storage))
    s3.fs.pipe(f"{bucket}/a.tif.aux.xml", NODATA_PAM.encode())
    versions.append(get_version(f"{bucket}/{name}", input_storage=storage))
    assert len(set(versions)) == 4
    assert get_version(f"{bucket}/{name}", input_storage=storage) == versions[-1]


@pytest.mark.parametrize("prefix", ["/vsis3/", "/vsicurl/{endpoint}/"])
def test_vrt_version_follows_a_source_that_gdal_fetches(s3, tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("AWS_S3_ENDPOINT", s3.endpoint)
    monkeypatch.setenv("AWS_VIRTUAL_HOSTING", "FALSE")
    key = f"{s3.bucket(public=True)}/a.tif".removeprefix("s3://")
    vrt = write_vrt(tmp_path / "scene.vrt", prefix.format(endpoint=s3.endpoint) + key)
    versions = []
    for offset in (0, 0, 1):
        s3.fs.pipe(key, write(tmp_path / "a.tif", PIXELS + offset).read_bytes())
        versions.append(get_version(vrt))
        np.testing.assert_array_equal(whole(stack_of(vrt)).pixels[0], PIXELS[0] + offset)
    assert versions[0] == versions[1] != versions[2]
    s3.fs.rm(key)
    with pytest.raises(raycd.JobError, match=r"a\.tif"):
        get_version(vrt)
