import shutil

import numpy as np
import pytest
from affine import Affine

from raycd import JobError
from tests.archives import TRANSFORM, write_tiff
from tests.training.pairs import F1, evaluate, images, mask, save, write_envi, write_pair


def names(dataset, **settings):
    scores = evaluate(dataset, **settings)
    assert scores.f1 == F1
    return [pair.name for pair in scores.pairs]


def test_envi_files_need_no_suffix(tmp_path):
    for part, pixels in zip(("A", "B", "label"), (*images(), mask()[None]), strict=True):
        write_envi(tmp_path / part / "one", pixels)
        (tmp_path / part / "LICENCE").write_text("No image.")
    assert names(tmp_path) == ["one"]


def write_city(images_folder, labels_folder, coarser=1):
    for n, (image, day) in enumerate(zip(images(), ("20160101", "20180101"), strict=True), 1):
        step = coarser if n == 2 else 1
        for band, pixels in zip(("B02", "B03", "B04"), image[:, ::step, ::step], strict=True):
            path = images_folder / f"imgs_{n}" / f"T33UUU_{day}T100000_{band}.tif"
            write_tiff(path, pixels[None].astype(np.uint16) * 40, TRANSFORM @ Affine.scale(step))
        save(images_folder / "pair" / f"img{n}.png", image)
    save(labels_folder / "cm" / f"{labels_folder.name}-cm.tif", mask() + 1)


@pytest.mark.parametrize("parts", [("T1", "T2", "GT"), ("Image1", "Image2", "labels")])
def test_usual_names_and_clutter_make_no_difference(tmp_path, parts):
    write_pair(tmp_path, "one.PNG", parts)
    (tmp_path / parts[2] / "one.PNG").rename(tmp_path / parts[2] / "one.png")
    for clutter in (".DS_Store", "Thumbs.db", "SOURCE.txt", "._one.png"):
        (tmp_path / parts[0] / clutter).write_text("clutter")
    assert names(tmp_path) == ["one"]


def test_splits_and_scenes_choose_the_pairs(tmp_path):
    for split, name in [("train", "1"), ("val", "1"), ("test", "2"), ("test", "10")]:
        write_pair(tmp_path / split, f"{name}.png")
    assert names(tmp_path, split="test") == ["test/2", "test/10"]
    assert names(tmp_path, split="validation") == ["val/1"]
    assert names(tmp_path, scenes="train/*,10") == ["test/10", "train/1"]
    assert names(tmp_path, exclude="test") == ["train/1", "val/1"]
    with pytest.raises(JobError, match="no split 'tset'"):
        evaluate(tmp_path, split="tset")
    with pytest.raises(JobError, match="No scene matches 'paris'"):
        evaluate(tmp_path, scenes="paris")


def test_folders_may_be_links(tmp_path):
    (tmp_path / "linked").mkdir()
    for part in write_pair(tmp_path / "real").iterdir():
        (tmp_path / "linked" / part.name).symlink_to(part)
    assert names(tmp_path / "linked") == ["one"]


def test_a_split_may_be_a_list_of_names(tmp_path):
    write_pair(write_pair(tmp_path), "two.png")
    (tmp_path / "list").mkdir()
    (tmp_path / "list/val.txt").write_bytes(b"two.png\r\n")
    assert names(tmp_path, split="val") == ["two"]


@pytest.mark.parametrize("name", ["1", "a", "2021-03-04"])
def test_a_folder_for_each_pair(tmp_path, name):
    for file, pixels in zip(
        ("im1.bmp", "im2.BMP", "gt.bmp"), (*images(), 255 * mask()), strict=True
    ):
        save(tmp_path / name / file, pixels)
    assert names(tmp_path) == names(tmp_path / name) == [name]


def test_a_date_in_the_shared_name_does_not_join_the_two_images(tmp_path):
    assert names(write_pair(tmp_path, "20200501_7.png")) == ["20200501_7"]


def test_cities_in_one_tree_in_two_or_alone(tmp_path):
    write_city(tmp_path / "flat/rome", tmp_path / "flat/rome")
    assert names(tmp_path / "flat") == names(tmp_path / "flat/rome") == ["rome"]

    tree = tmp_path / "official"
    for city, labels in (("rome", "Train Labels"), ("oslo", "Test Labels")):
        write_city(tree / "Onera - Images" / city, tree / f"Onera - {labels}" / city)
    assert names(tree) == ["oslo", "rome"]
    assert names(tree, split="test") == ["oslo"]
    shutil.rmtree(tree / "Onera - Test Labels")
    assert names(tree) == ["rome"]


def test_dates_on_different_grids_are_scored_on_the_grid_of_the_label(tmp_path):
    write_city(tmp_path, tmp_path, coarser=2)
    scores = evaluate(tmp_path)
    assert (scores.pixels, scores.changed_pixels, scores.f1) == (64 * 64, 512, F1)


def test_a_pair_with_no_label_is_named_and_left_out(tmp_path, caplog):
    write_pair(write_pair(tmp_path), "two.png", ("A", "B"))
    assert names(tmp_path) == ["one"]
    assert "no label: two" in caplog.text


def test_unpaired_and_doubled_files_are_refused(tmp_path):
    write_pair(write_pair(tmp_path), "two.png")
    (tmp_path / "B/two.png").unlink()
    with pytest.raises(JobError, match=r"A/two\.png has no later image"):
        evaluate(tmp_path)
    save(tmp_path / "label/one.tif", mask())
    with pytest.raises(JobError, match="more than one label"):
        evaluate(tmp_path, scenes="one")


def test_a_folder_with_no_pairs_is_refused(tmp_path):
    with pytest.raises(JobError, match="does not exist"):
        evaluate(tmp_path / "absent")
    (tmp_path / "A").mkdir()
    with pytest.raises(JobError, match="no files"):
        evaluate(tmp_path)
    with pytest.raises(JobError, match="no labelled pairs"):
        evaluate(write_pair(tmp_path, parts=("A", "B")))
