import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from raycd import JobError
from tests.archives import write_tiff
from tests.training.pairs import F1, evaluate, mask, save, write_pair


def paletted(indexes, colours):
    picture = Image.fromarray(indexes)
    picture.putpalette(colours)
    return picture


def tagged(pixels, nodata):
    return lambda path: write_tiff(path, pixels[None], None, crs=None, nodata=nodata)


def with_label(folder, name, label):
    write_pair(folder, parts=("A", "B"))
    path = folder / "label" / name
    label(path) if callable(label) else save(path, label)
    return folder


ON, OFF = 255 * mask(), 0 * mask()
SAME = {
    "0 and 1": ("one.png", mask()),
    "1 and 2": ("one.tif", mask() + 1),
    "one bit": ("one.png", Image.fromarray(mask() > 0)),
    "sixteen bits": ("one.png", mask() * np.uint16(65535)),
    "floats": ("one.tif", mask().astype(np.float32)),
    "red on black": ("one.png", np.stack([ON, OFF, OFF])),
    "opaque": ("one.png", np.stack([ON, ON, ON, OFF + 255])),
    "on a transparent ground": ("one.png", np.stack([ON, ON, ON, ON])),
    "white first in the palette": ("one.png", paletted(1 - mask(), [255, 255, 255, 0, 0, 0])),
    "styled": ("one.png", paletted(mask(), [200, 200, 200, 255, 0, 0])),
    "JPEG": ("one.jpg", ON),
    "soft edges": ("one.png", gaussian_filter(ON, 0.7)),
    "0 tagged as no data": ("one.tif", tagged(ON, 0)),
}


@pytest.mark.parametrize("kind", SAME)
def test_labels_mean_the_same_however_they_are_saved(tmp_path, kind):
    scores = evaluate(with_label(tmp_path, *SAME[kind]))
    assert (scores.pixels, scores.changed_pixels, scores.f1) == (64 * 64, 512, F1)


@pytest.mark.parametrize(("other", "changed"), [(mask(), 64 * 64), (mask() + 1, 0)])
def test_a_label_that_is_all_1_goes_by_the_others(tmp_path, other, changed):
    write_pair(tmp_path, "1.png", label=OFF + 1)
    with pytest.raises(JobError, match="1 everywhere"):
        evaluate(tmp_path)
    assert evaluate(write_pair(tmp_path, "2.png", label=other)).pairs[0].changed_pixels == changed


@pytest.mark.parametrize(("blank", "nodata"), [(9, 9), (255, None), (np.nan, None)])
def test_unlabelled_pixels_are_not_scored(tmp_path, blank, nodata):
    partial = mask().astype(np.float32)
    partial[:, :12] = blank
    scores = evaluate(with_label(tmp_path, "one.tif", tagged(partial, nodata)))
    assert (scores.pixels, scores.precision) == (64 * 52, 1)


WRONG = {
    "is 32 x 64 px": ON[:, :32],
    "not plain which mean change": mask() + 2 * mask(np.s_[40:]),
    "not plain which mean": np.arange(64 * 64).reshape(64, 64).astype(np.uint8),
    "255 is tagged as no data": tagged(ON, 255),
    "no pixel to score": tagged(OFF + 9, 9),
    "cannot be read": lambda path: path.parent.mkdir() or path.write_text("no picture"),
}


@pytest.mark.parametrize("message", WRONG)
def test_a_label_that_does_not_fit_or_is_ambiguous_is_refused(tmp_path, message):
    with pytest.raises(JobError, match=message):
        evaluate(with_label(tmp_path, "one.tif", WRONG[message]))
