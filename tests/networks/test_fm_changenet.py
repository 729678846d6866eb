"""FM-ChangeNet against its paper."""

import math

import pytest
import torch

from raycd.networks import transport
from raycd.networks.choose import build
from raycd.networks.protocol import Batch, mask_loss


def network(bands=3, **options):
    torch.manual_seed(0)
    return build("fm-changenet", options, bands, pretrained=False)


def squares(bands=3):
    before = torch.randn(2, bands, 64, 64, generator=torch.Generator().manual_seed(0))
    truth = torch.zeros(2, 1, 64, 64)
    truth[0, :, 8:30, 10:40] = truth[1, :, 36:60, 20:50] = 1
    return Batch(before, before + 3 * truth, truth)


def test_the_papers_preset_has_the_papers_size():
    with torch.device("meta"):
        size = sum(weight.numel() for weight in network(preset="paper").parameters())
    assert size == pytest.approx(11.2e6, rel=0.15)


def test_it_overfits_a_tiny_batch():
    model, batch = network(bands=5, draws=2), squares(bands=5)
    (optimizer,) = model.optimizers()
    for _ in range(40):
        sum(model.losses(batch).values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    found, truth = model.eval()(batch.before, batch.after) > 0, batch.truth == 1
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.95


def test_the_flow_loss_halves_with_each_scale():
    velocities = [torch.full((4, 1, 2, 3, 3), error) for error in (1.0, 2.0, 3.0, 4.0)]
    loss = transport.flow_loss(velocities, [torch.zeros(1, 2, 3, 3)] * 4)
    assert loss == 1 + 0.5 * 4 + 0.25 * 9 + 0.125 * 16


def test_the_consistency_loss_is_the_error_of_both_ends():
    first, last, velocity = torch.randn(3, 1, 2, 3, 3, generator=torch.Generator().manual_seed(0))
    t = 0.25
    between = (1 - t) * first + t * last
    ends = (between + (1 - t) * velocity - last, between - t * velocity - first)
    loss = transport.consistency_loss(velocity[None], last - first, torch.tensor([[t]]))
    assert loss == pytest.approx(sum(end.square().mean() for end in ends))
    assert loss == pytest.approx(0.625 * transport.flow_loss([velocity], [last - first]))


def test_the_variation_loss_adds_both_directions():
    assert transport.variation_loss(torch.tensor([[0.0, 1], [3, 6]])) == (3 + 5) / 2 + (1 + 3) / 2


def test_the_mask_loss_passes_over_what_is_unlabelled():
    loss = mask_loss(torch.tensor([0.0, 0, 0, 9]), torch.tensor([1, 0, 0, math.nan]))
    assert loss == pytest.approx(math.log(2) + 1 - (2 * 0.5 + 1) / (1.5 + 1 + 1))


@pytest.mark.parametrize(
    ("path", "quarter"),
    [("linear", 0.25), ("squared", 1 / 16), ("smoothstep", 5 / 32), ("learned", None)],
)
def test_each_path_joins_the_two_dates_and_trains(path, quarter):
    model = network(path=path, sampler="beta")
    start, share, end = model.path(torch.tensor([0, 0.25, 1])).tolist()
    assert (start, end) == (0, 1)
    assert share == quarter or (quarter is None and 0 < share < 1)
    sum(model.losses(squares()).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_beta_sampler_favours_the_middle():
    torch.manual_seed(0)
    assert transport.draw("beta", (9000,)).var() == pytest.approx(1 / 20, rel=0.05)
    assert transport.draw("uniform", (9000,)).var() == pytest.approx(1 / 12, rel=0.05)


@torch.no_grad()
def test_inference_averages_the_logits_of_four_times_and_no_window_sets_the_percentiles():
    model, batch = network().eval(), squares()
    before, after = model.encode(batch.before), model.encode(batch.after)
    each = [model.decode(before, after, torch.full((1, 2), t))[0] for t in (0.2, 0.4, 0.6, 0.8)]
    together = model(batch.before, batch.after)
    torch.testing.assert_close(together, torch.pixel_shuffle(sum(each) / 4, 4))
    torch.testing.assert_close(together[:1], model(batch.before[:1], batch.after[:1]))

    model.finish([batch])
    magnitude = model.compare(before, after)[:, 1]
    low, high = model.state_dict()["percentiles"]
    assert ((magnitude > low) & (magnitude < high)).float().mean() > 0.9
