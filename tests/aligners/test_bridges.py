"""Composing flows, and chaining them through a bridge."""

import numpy as np
import pytest
import torch

from raycd.aligners.bridges import CrossFade, Known, chained
from raycd.aligners.dense import Dense, Frame, inside, positions
from raycd.aligners.keypoints import Keypoints
from raycd.aligners.nodes import on_nodes, then
from raycd.aligners.protocol import SPACING
from raycd.aligners.tie_matcher import TieMatcher
from tests.engine.test_alignment import land, view

HERE = positions(torch.empty(129, 193))


def turn(places, degrees=15, centre=96 + 64j):
    moved = (torch.complex(*places) - centre) * complex(np.exp(1j * np.radians(degrees)))
    return torch.stack([moved.real + centre.real, moved.imag + centre.imag])


def shear(places):
    x, y = places
    return torch.stack([1.1 * x + 0.2 * y - 20, 0.95 * y + 3])


def bend(places):
    x, y = places
    return torch.stack([x + 9 * torch.sin(y / 25), y + 7 * torch.cos(x / 30)])


def dense(function, certainty=1.0):
    return Dense(function(HERE) - HERE, torch.full(HERE.shape[1:], certainty))


def frame(ground, degrees=0.0):
    pixels = torch.from_numpy(view(ground, degrees=degrees))
    return Frame.of(pixels, torch.ones(pixels.shape[1:], dtype=torch.bool))


def miss(flow, degrees):
    here = positions(flow.shift)
    truth = turn(here, degrees, 127.5 + 127.5j) - here
    return float(torch.hypot(*(flow.shift - truth))[64:192, 64:192].mean())


@pytest.mark.parametrize(("first", "second"), [(turn, shear), (turn, bend), (bend, bend)])
def test_composition_is_exact_where_adding_is_not(first, second):
    one, other = dense(first, 0.8), dense(second, 0.5)
    composed, kept = one.then(other), inside(first(HERE), HERE)
    exact = second(first(HERE)) - HERE
    assert (composed.shift - exact)[:, kept].abs().max() < 0.01
    assert (one.shift + other.shift - exact)[:, kept].abs().max() > 2
    np.testing.assert_allclose(composed.certainty, 0.4 * kept, atol=1e-5)
    assert not kept.all()


def test_affine_fields_on_nodes_compose_exactly_also_past_their_rim():
    nodes = HERE[:, ::SPACING, ::SPACING]
    composed = then(turn(nodes) - nodes, shear(nodes) - nodes)
    np.testing.assert_allclose(composed, shear(turn(nodes)) - nodes, atol=0.05)


def test_a_match_that_passes_under_a_mask_loses_its_certainty():
    ground = land(0)
    clouded = frame(ground)
    clouded.clear[100:140, 100:140] = False
    flow = chained([frame(ground), clouded, frame(ground)], TieMatcher(32))
    assert flow.certainty[100:140, 100:140].max() == 0
    assert flow.certainty[20:80, 20:80].min() > 0.5


def test_wild_guesses_do_not_bend_the_field_on_the_nodes():
    flow = dense(turn)
    wild = torch.rand(HERE.shape[1:], generator=torch.Generator().manual_seed(0)) < 0.2
    wild[20:60, 20:70] = True
    found = on_nodes(Dense(flow.shift + 25 * wild, flow.certainty))
    assert (found.shift - flow.shift[:, ::SPACING, ::SPACING]).abs().max() < 0.2
    assert on_nodes(dense(turn, 0.0)) is None


def test_a_known_bridge_recovers_a_rotation_that_direct_matching_loses():
    ground, matcher = land(3), TieMatcher(32)
    first, *between, last = (frame(ground, degrees) for degrees in (0, 25, 50, 75, 100))
    assert miss(chained(Known(between).frames(first, last), matcher), 100) < 0.5
    assert miss(chained(Known().frames(first, last), matcher), 100) > 30
    assert miss(chained(CrossFade(5).frames(first, last), matcher), 100) > 30


@pytest.mark.parametrize("saved", [TieMatcher(32), Keypoints.find("sift", None)], ids=str)
def test_matchers_agree_on_the_convention_and_on_what_they_cannot_know(saved):
    ground, matcher = land(4), saved.load("cpu")
    flow = matcher.match(frame(ground), frame(ground, 12))
    assert miss(flow, 12) < 0.5
    assert flow.certainty[64:192, 64:192].mean() > 0.3
    assert matcher.match(frame(ground), frame(land(5))).certainty.max() == 0
