import pytest

from raycd.core.errors import JobError
from tests.sources.archives import days, find, write, write_all


@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("2021-06-01.tif", "2021-06-01"),
        ("site_2021_06_01_v2.TIF", "2021-06-01"),
        ("20210601103000_3B.tif", "2021-06-01"),
        ("tile_99999999_20210601.tif", "2021-06-01"),
        ("LC08_L2SP_008059_20191201_20200825_02_T1.tif", "2019-12-01"),
        ("LT50350322000296XXX02_stack.gtif", "2000-10-22"),
        ("MOD09GA.A2020061.h18v04.061.2020063031337.tif", "2020-03-01"),
        ("HLS.S30.T32TMS.2020061T103021.v2.0.tif", "2020-03-01"),
        ("T60HUB_20200301T222541.tif", "2020-03-02"),  # morning in New Zealand
        ("T01GEM_20200301T222541.tif", "2020-03-02"),  # the same pass, beyond the antimeridian
        ("T06VVN_20190629T212529.tif", "2019-06-29"),
        ("mosaic_2021-06.tif", "2021-06-01"),
        ("25.12.2019.tif", "2019-12-25"),
        ("post_12-20-2020.tif", "2020-12-20"),
        ("05-05-2020.tif", "2020-05-05"),
        ("15Jan2020.tif", "2020-01-15"),
        ("2020-Jan-15.tif", "2020-01-15"),
        ("March 3, 2020.tif", "2020-03-03"),
        ("2020-1-5.tif", "2020-01-05"),
        ("x_2020032.tif", "2020-02-01"),
        ("June2020.tif", "2020-06-01"),
        ("2019_jul.tif", "2019-07-01"),
        ("marsh_2020.tif", "2020-01-01"),
        ("dem_2000m_2021.tif", "2021-01-01"),
        ("2019/19500101.tif", "2019-01-01"),
        ("2019/T60HUB_20191231T222541.tif", "2020-01-01"),
        ("ortho2021.tif", "2021-01-01"),
        ("2021-06-01/image.tif", "2021-06-01"),
        ("2021/6/15/image.tif", "2021-06-15"),
        ("year=2021/month=06/image.tif", "2021-06-01"),
        ("2019/tile_2000_1990.tif", "2019-01-01"),
        ("2019/2000.tif", "2019-01-01"),
        ("2019/2019-06.tif", "2019-06-01"),
        ("delivery_2024/site_2019.tif", "2019-01-01"),
        ("download_2024-05-01/S2_20190601.tif", "2019-06-01"),
    ],
)
def test_date_is_read_from_the_name(tmp_path, name, day):
    write_all(tmp_path, name, "1980-01-01.tif")
    assert days(find(tmp_path)) == ["1980-01-01", day]


def test_year_folders_of_tiles_are_two_mosaics(tmp_path):
    for year in (2019, 2023):
        for n in range(12):
            write(tmp_path / f"{year}/tile_{1995 + n}_{n + 1:02}.tif", column=n)
    for inputs in ([tmp_path], [tmp_path / "2023", tmp_path / "2019"], [tmp_path / "*/*.tif"]):
        assert days(find(*inputs)) == ["2019-01-01"] * 12 + ["2023-01-01"] * 12


@pytest.mark.parametrize("numbers", [(1000, 2000, 3000), (1990, 2000, 2010)])
def test_tile_numbers_in_undated_folders_are_not_years(tmp_path, numbers):
    for folder in ("old", "new"):
        for n, number in enumerate(numbers):
            write(tmp_path / folder / f"tile_{number}_0.tif", column=n)
    found = find(tmp_path / "old", tmp_path / "new")
    assert days(found) == ["0"] * 3 + ["1"] * 3
    assert "/old/" in found.scenes[0].address


@pytest.mark.parametrize(
    "names",
    [
        ("z.tif", "a.tif"),
        ("pre_2000m.tif", "post_1950m.tif"),
        ("2024-05-01/before.tif", "2024-05-01/after.tif"),
        ("A/test_2000_0512.tif", "B/test_2000_0512.tif"),
        ("site_2019_before.tif", "site_2019_after.tif"),
        ("2020-01-01.tif", "2020-01-01.tif"),
        ("scene_B04.tif", "scene_B04.tif"),
        ("original/2020-01-01.tif", "edited/2020-01-01.tif"),
    ],
)
def test_two_inputs_that_dates_do_not_tell_apart_are_before_and_after(tmp_path, names):
    paths = write_all(tmp_path, *names)
    found = find(*paths)
    assert [(scene.day, scene.address) for scene in found.scenes] == list(
        enumerate(map(str, paths))
    )
    assert "before" in found.notes[0]


def test_two_scenes_of_one_day_are_one_date(tmp_path):
    west = write(tmp_path / "2020-01-01_west.tif")
    east = write(tmp_path / "2020-01-01_east.tif", column=1)
    assert days(find(west, east)) == ["2020-01-01"] * 2
    assert find(west, east).scenes == find(east, west).scenes


@pytest.mark.parametrize(
    "names", [("a.tif", "b.tif", "c.tif"), ("2020-01-01.tif", "b.tif")], ids=["three", "one-dated"]
)
def test_other_undated_inputs_need_dates(tmp_path, names):
    with pytest.raises(JobError, match=r"No date is known for .*b\.tif"):
        find(*write_all(tmp_path, *names))


def test_a_stray_among_the_scenes_of_a_year_is_not_given_that_year(tmp_path):
    write_all(tmp_path, "2019/2019-06-01.tif", "2019/2019-07-01.tif", "2019/dem.tif", "2020/a.tif")
    with pytest.raises(JobError, match=r"dem\.tif"):
        find(tmp_path)


@pytest.mark.parametrize("names", [("before.tif", "after.tif"), ("2019_wet.tif", "2019_dry.tif")])
def test_images_of_one_place_without_clear_dates_are_not_mosaicked(tmp_path, names):
    write_all(tmp_path, *names, count=3)
    with pytest.raises(JobError, match="same place"):
        find(tmp_path)


def test_the_job_gives_dates(tmp_path):
    a, b, c = write_all(tmp_path, "v2_01022020.tif", "v10_03012020.tif", "v11_05062021.tif")
    assert days(find(tmp_path, dates="%d%m%Y")) == ["2020-01-03", "2020-02-01", "2021-06-05"]
    listed = find(c, a, b, dates=["2003", "2001-02-03", "2002"])
    assert [scene.id for scene in listed.scenes] == [a.name, b.name, c.name]
    assert find(tmp_path, dates=["2001-02-03", "2002", "2003"]).scenes == listed.scenes
    assert days(find({"path": a, "date": "2030-01-01"}, c, dates="%d%m%Y"))[1] == "2030-01-01"
    with pytest.raises(JobError, match="2 dates for 3 scenes"):
        find(tmp_path, dates=["2001", "2002"])
    with pytest.raises(JobError, match="does not fit"):
        find(tmp_path, dates="%Y-%m-%d")


def test_listed_dates_follow_the_letters_of_names_and_not_their_lengths(tmp_path):
    names = ["site1_autumn.tif", "site1_midwinter.tif", "site1_spring.tif"]
    write_all(tmp_path, *names)
    found = find(tmp_path, dates=["2020-10-01", "2021-01-01", "2021-04-01"])
    assert [scene.id for scene in found.scenes] == names


def test_old_sentinel_names_give_the_day_of_acquisition(data):
    for city in sorted((data / "oscd").glob("*/")):
        found = find(city / "imgs_1", city / "imgs_2")
        published = (city / "dates.txt").read_text().split()[1::2]
        assert [f"{scene.day:%Y%m%d}" for scene in found.scenes] == published


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("01-02-2020.tif", "2021-01-01.tif"), "the day or with the month"),
        (("2019/01.02.2019.tif", "2019/01.03.2019.tif", "2020/a.tif"), "the day or with the month"),
        (("2020-03-01.tif", "ortho2020.tif"), "before or after"),
        (("2020-06-10.tif", "June2020.tif"), "before or after"),
        (("2020-06.tif", "ortho2020.tif"), "before or after"),
        (("31.02.2020.tif", "2021-01-01.tif"), "No date is known"),
    ],
)
def test_an_order_that_would_be_a_guess_stops_the_job(tmp_path, names, message):
    paths = write_all(tmp_path, *names)
    for inputs in (paths, [tmp_path]):
        with pytest.raises(JobError, match=message):
            find(*inputs)


@pytest.mark.parametrize("first", [0, 1, 11])
@pytest.mark.parametrize(
    "layout",
    [
        "{year}/ortho_{year}_{row:02}_{col:02}.tif",
        "{year}/ortho_{row:02}_{col:02}_{year}.tif",
        "{year}/{year}-{row}-{col}.tif",
        "{year}/{year}_{n:02}.tif",
        "{year}/{n:02}/ortho.tif",
        "{year}/{row:02}/{col:02}/ortho.tif",
        "{year}/1950{row:02}{col:02}.tif",
        "{year}/{year}{n:03}.tif",
        "{year}/t{n}_{year}061{row}.tif",
        "ortho_{year}/{year}_{row:02}_{col:02}.tif",
    ],
)
def test_tiles_in_a_years_folder_are_one_date_whatever_their_numbers(tmp_path, layout, first):
    for year in (2019, 2023):
        for n in range(6):
            name = layout.format(year=year, n=first + n, row=first + n // 2, col=first + n % 2)
            write(tmp_path / name, column=0.875 * n)  # with a rim in common
    expected = ["2019-01-01"] * 6 + ["2023-01-01"] * 6
    assert days(find(tmp_path)) == expected
    assert days(find(*tmp_path.iterdir(), end="2023-01-31")) == expected


def test_a_series_in_year_folders_stays_a_series(tmp_path):
    months = [f"{year}/{month:02}" for year in (2019, 2020) for month in (1, 2)]
    for month in months:
        for column in (0, 1):
            write(tmp_path / month / f"{column}.tif", column=column)
    assert days(find(tmp_path))[::2] == [f"{month.replace('/', '-')}-01" for month in months]
    (tmp_path / "2020/02/0.tif").write_text("broken")
    assert len(find(tmp_path, end="2020-01").scenes) == 6
