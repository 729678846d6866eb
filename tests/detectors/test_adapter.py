"""Models of every habit give the answer of their own forward."""

import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

from raycd.core.device import Device
from raycd.core.errors import JobError
from tests import models
from tests.detectors.running import assert_close, chosen, detected, images, loaded, one_by_one


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, before, after):
        return self.function(before, after)


def distance(before, after):
    return (after - before).abs().mean(1, keepdim=True)


def logit(before, after):
    return 10 * distance(before, after) - 3


def two(before, after):
    return torch.cat([before[:, :1], before[:, :1] + logit(before, after)], 1)


@pytest.mark.parametrize(
    ("function", "declared"),
    [
        (logit, None),
        (lambda *pair: logit(*pair)[:, 0], None),
        (lambda *pair: logit(*pair).double(), "logits"),
        (two, None),
        (lambda *pair: logit(*pair).sigmoid(), None),
        (lambda *pair: logit(*pair).sigmoid(), "probabilities"),
        (lambda *pair: two(*pair).softmax(1), None),
        (lambda *pair: two(*pair).log_softmax(1), None),
    ],
)
def test_every_form_of_output_becomes_the_same_probability(function, declared):
    pair = images()
    detector = loaded(chosen(Function(function), model_output=declared))
    assert_close(detected(detector, *pair), logit(*pair).sigmoid())


@pytest.mark.parametrize("cut", [0, 0.3, 500])
def test_a_mask_is_read_as_probabilities_and_that_is_logged(cut, caplog):
    caplog.set_level(logging.INFO, "raycd")
    pair = [image * (3 * cut + 1) for image in images()]
    detector = loaded(chosen(Function(lambda *pair: distance(*pair) > cut)))
    assert_close(detected(detector, *pair), (distance(*pair) > cut).float())
    assert "read as probabilities" in caplog.text


def test_logits_that_are_small_only_for_small_input_stay_logits():
    model, pair = Function(lambda *pair: distance(*pair) / 1e5 + 0.2), images()
    assert_close(detected(loaded(chosen(model)), *pair), model(*pair).sigmoid())


@pytest.mark.parametrize("finish", [lambda logits: logits, lambda logits: logits.softmax(1)])
def test_classes_come_as_probabilities(finish):
    model, pair = models.Classes(), images()
    recipe = chosen(Function(lambda *pair: finish(model(*pair))), model_output="classes")
    assert (recipe.output, recipe.channels) == ("classes", 3)
    assert_close(detected(loaded(recipe), *pair), model(*pair).softmax(1))


def test_values_are_kept_exactly_at_any_precision():
    pair = [image * 65535 for image in images()]
    recipe = chosen(models.Both(), model_output="values")
    assert detected(loaded(recipe, precision="bf16"), *pair).equal(torch.cat(pair, 1))


def test_a_distance_is_refused_only_where_it_would_mark_everything():
    with pytest.raises(JobError, match=r"distance.*model_output: values"):
        chosen(Function(distance))
    assert chosen(Function(distance), threshold=0.6).threshold == 0.6


@pytest.mark.parametrize(
    ("function", "declared", "message"),
    [
        (logit, "probabilities", "outside 0 to 1"),
        (logit, "classes", "one channel"),
        (lambda a, b: a - b, None, "3 channels"),
        (lambda a, b: logit(a, b)[..., ::2, ::2], None, r"shape \(1, 1, 256, 256\)"),
        (lambda a, b: logit(a, b).mean(), None, r"shape \(\)"),
        (lambda a, b: {"out": logit(a, b)}, None, "returns a dict"),
        (lambda a, b: logit(a, b).log(), None, "NaN"),
        (lambda a, b: a[:, 3] - b[:, 3], None, "red, green, blue.*IndexError"),
        (lambda a, b: functional.dropout(logit(a, b)), None, "two answers"),
    ],
)
def test_a_wrong_model_is_refused_with_its_name_and_the_cause(function, declared, message):
    with pytest.raises(JobError, match=f"^Function .*{message}"):
        chosen(Function(function), model_output=declared)


def test_failing_on_huge_input_alone_is_no_fault():
    def fussy(before, after):
        assert before.max() < 1e5
        return logit(before.exp(), after.exp())

    pair = images()
    assert_close(detected(loaded(chosen(Function(fussy))), *pair), fussy(*pair).sigmoid())


@pytest.mark.parametrize(
    ("model", "shape", "settings", "expected"),
    [
        (models.Blurred(), (5000, 5000), {}, (512, 64)),
        (models.Blurred(), (70, 10), {}, (96, 12)),
        (models.Blurred(), (70, 10), {"overlap": 100}, (512, 100)),
        (models.Blurred(), (70, 10), {"window": 200}, (200, 25)),
        (models.Blurred(), (70, 10), {"window": 33, "overlap": 0}, (33, 0)),
        (models.Difference(), (5000, 5000), {}, (256, 0)),
        (models.Difference(), (70, 10), {"overlap": 8}, (128, 8)),
        (Function(lambda *pair: logit(*pair).view(-1, 1, 512, 512)), (70, 10), {}, (512, 64)),
    ],
)
def test_window_and_overlap(model, shape, settings, expected):
    recipe = chosen(model, shape=shape, **settings)
    assert (recipe.window, recipe.overlap) == expected


def test_a_window_that_cannot_work_is_refused():
    halves = Function(lambda *pair: functional.pixel_shuffle(
        functional.pixel_unshuffle(logit(*pair), 2), 2
    ))  # fmt: skip
    with pytest.raises(JobError, match="fails on windows of 33 px"):
        chosen(halves, window=33)
    with pytest.raises(JobError, match=r"less than window \(512\)"):
        chosen(halves, overlap=512)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: logit(a / a.mean((2, 3), keepdim=True), b),
        lambda a, b: logit(a, b) + torch.linspace(0, 1, a.shape[-1]),
        lambda a, b: logit(a, b) + 0.01 * logit(a, b).roll(1, 2),
        lambda a, b: functional.avg_pool2d(distance(a, b), 3, 1, 1) > 500,
        lambda a, b: torch.full_like(a[:, :1], -3),
    ],
)
def test_a_model_that_may_look_beyond_its_pixel_keeps_its_overlap(function):
    assert chosen(Function(function)).overlap == 8


def test_pointwise_convolutions_are_pixelwise():
    layer = nn.Conv2d(3, 1, 1)
    recipe = chosen(Function(lambda a, b: layer(a - b)))
    assert (recipe.overlap, recipe.neural) == (0, False)


class Nested(models.Siamese):
    def encode(self, image):
        return {"levels": tuple(super().encode(image)), "size": image.shape[2:], "extra": None}

    def compare(self, before, after):
        logits = super().compare(before["levels"], after["levels"])
        return functional.interpolate(logits, after["size"])


class InPlace(models.Siamese):
    def encode(self, image):
        return super().encode(image.sub_(0.5))

    def compare(self, before, after):
        after[0] -= 0.5 * before[0]
        return super().compare(before, after)


class Viewing(models.Siamese):
    def encode(self, image):
        return [part.view(len(part), -1).view(part.shape) for part in super().encode(image)]


class BatchLast(models.Siamese):
    def encode(self, image):
        return [part.movedim(0, -1) for part in super().encode(image)]

    def compare(self, *sides):
        return super().compare(*([part.movedim(-1, 0) for part in side] for side in sides))


class BatchStatistics(models.Siamese):
    def encode(self, image):
        image = image / image.amax((1, 2, 3), keepdim=True)
        return super().encode(image - image.mean())


class OnlyPair(models.Siamese):
    forward = nn.Module.forward


class OtherForward(models.Siamese):
    def forward(self, before, after):
        return super().forward(before * 2, after * 2)


class DataInEncoding(Nested):
    def encode(self, image):
        return {**super().encode(image), "extra": image.mean().item()}

    def compare(self, before, after):
        return super().compare(before, after) + 100 * (before["extra"] - after["extra"])


@pytest.mark.parametrize(
    ("kind", "paired"),
    [(kind, True) for kind in (Nested, InPlace, Viewing, BatchLast, BatchStatistics)]
    + [(OtherForward, False), (DataInEncoding, False)],
)
@torch.no_grad()
def test_awkward_models_give_the_answer_of_their_forward(kind, paired):
    recipe = chosen(kind())
    detector, (before, after) = recipe.load(Device()), images(batch=3)
    after[1] **= 4
    expected = one_by_one(kind(), before, after).sigmoid()
    assert_close(detected(detector, before, after), expected)
    assert bool(recipe.encoding_bytes) == paired
    if paired:
        kept = detector.encode(before[:1].clone()), detector.encode(after[:1].clone())
        for _ in range(2):
            assert_close(detector.compare(*kept, None), expected[:1])


def test_a_model_may_have_only_encode_and_compare():
    recipe, pair = chosen(OnlyPair()), images()
    assert recipe.encoding_bytes
    assert_close(detected(loaded(recipe), *pair), one_by_one(models.Siamese(), *pair).sigmoid())


@pytest.mark.parametrize("window", [1, 2, 37])
@pytest.mark.parametrize("bands", [1, 3])
def test_tiny_and_odd_windows(window, bands):
    model, pair = models.Siamese(bands), images(window, batch=3, bands=bands)
    detector = loaded(chosen(model, tuple("abc")[:bands], window=window))
    assert detector.batch_size == min(64, 256**2 // window**2)
    assert_close(detected(detector, *pair), one_by_one(model, *pair).sigmoid())
