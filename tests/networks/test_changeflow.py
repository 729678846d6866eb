import math
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
import rasterio
import torch
from huggingface_hub import try_to_load_from_cache

from raycd.core.errors import JobError
from raycd.networks.choose import build
from raycd.networks.codecs import SmallCodec, Vae, synthetic_masks
from raycd.networks.protocol import Batch
from raycd.training.config import make_config
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

TINY = {"encoder": "test_resnet", "width": 32, "depth": 1, "heads": 2, "fusion": 16}
AS_PUBLISHED = {
    "fusion": 0, "predicts": "velocity", "auxiliary": 0, "mask": 0, "time_mean": 0,
    "time_spread": 1, "steps": 10, "samples": 5,
}  # fmt: skip


def tiny(bands=3, **options):
    torch.manual_seed(0)
    return build("changeflow", TINY | options, bands, pretrained=False)


def stirred(network):
    """A new DiT gives zeros, which would hide most faults."""
    for weight in network.dit.parameters():
        weight.data.normal_(0, 0.1)
    return network.eval().requires_grad_(False)


def pairs(count=2, bands=3, size=32):
    before = torch.randn(count, bands, size, size, generator=torch.Generator().manual_seed(1))
    truth = torch.zeros(count, 1, size, size)
    for index, mask in enumerate(truth):
        mask[:, 3 + 9 * index : 19 + 9 * index, 6:24] = 1
    return Batch(before, before + 3 * truth, truth)


def compared(network, before, after, seeds=None):
    seeds = None if seeds is None else torch.tensor(seeds)
    return network.compare(network.encode(before), network.encode(after), seeds)


def f1(logits, truth):
    return 200 * ((logits > 0) * truth).sum() / ((logits > 0).sum() + truth.sum())


def real_masks(folder):
    masks = []
    for file in sorted((folder / "label").iterdir()):
        with rasterio.open(file) as source:
            masks.append(source.read() > 0)
    return torch.from_numpy(np.stack(masks)).float()


@pytest.mark.parametrize(("options", "steps"), [({}, 60), (AS_PUBLISHED | {"width": 64}, 250)])
def test_it_overfits_a_tiny_batch(options, steps):
    network, batch = tiny(rate=0.01, **options), pairs()
    network.begin(repeat(batch), 1e-9)
    optimizers = network.optimizers()
    for _ in range(steps):
        sum(network.losses(batch).values()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert f1(compared(network.eval(), batch.before, batch.after), batch.truth) > 90


@pytest.mark.parametrize(("predicts", "expected"), [("velocity", 56 / 6), ("latent", 64 / 6)])
def test_flow_loss_matches_a_value_worked_out_by_hand(monkeypatch, predicts, expected):
    # A changed cell's latent is (8, 0, 0, 0, 0, 0), and a new network gives zeros. With noise
    # of 2, the velocity is (6, -2, ...): 36 + 5 * 4 = 56.
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 2))
    before, after, truth = pairs()
    loss = tiny(predicts=predicts).losses(Batch(before, after, torch.ones_like(truth)))["flow"]
    assert loss.item() == pytest.approx(expected)


def test_unlabelled_pixels_teach_nothing():
    network, (before, after, truth) = tiny(), pairs()
    sum(network.losses(Batch(before, after, truth * math.nan)).values()).backward()
    assert not any(w.grad.any() for w in network.parameters() if w.grad is not None)

    half = torch.ones_like(truth)
    half[..., 13:] = math.nan  # through the middle of a cell
    assert network.losses(Batch(before, after, half))["flow"].item() == pytest.approx(64 / 6)


@pytest.mark.parametrize("options", [{}, AS_PUBLISHED])
@pytest.mark.parametrize("bands", [1, 7])
def test_swapped_dates_give_exactly_the_same(options, bands):
    network, (before, after, truth) = stirred(tiny(bands, **options)), pairs(bands=bands)
    logits = compared(network, before, after, [5, 6])
    assert logits.shape == truth.shape
    assert logits.isfinite().all()
    assert torch.equal(logits, compared(network, after, before, [5, 6]))
    assert not torch.equal(logits, compared(network, before, before, [5, 6]))


def test_a_windows_seed_alone_decides_its_noise():
    network, (before, after, _) = stirred(tiny(steps=2, samples=3)), pairs(3)
    seeds = [-7, 2**40, 0]
    together = compared(network, before, after, seeds)
    with ThreadPoolExecutor(3) as threads:
        alone = threads.map(
            lambda n: compared(network, before[n, None], after[n, None], [seeds[n]]), range(3)
        )
    torch.testing.assert_close(torch.cat(list(alone)), together, atol=1e-3, rtol=1e-3)
    unseeded = compared(network, before, after)
    assert torch.equal(unseeded[2], together[2])
    assert (unseeded[1] - together[1]).abs().max() > 0.1


def test_confidence_is_the_mean_of_the_samples():
    # A new DiT has no velocity, so each sample ends as the noise that it began as.
    network, (before, after, _) = tiny(**AS_PUBLISHED).eval(), pairs(1)
    noise = np.random.default_rng(9).standard_normal((5, 6, 4, 4), np.float32)
    expected = network.codec.decode(torch.from_numpy(noise)).sigmoid().mean(0)
    torch.testing.assert_close(compared(network, before, after, [9])[0].sigmoid(), expected)


def test_a_vit_encodes_any_number_of_bands():
    network, (before, after, truth) = stirred(tiny(5, encoder="vit_tiny_patch16_224")), pairs(2, 5)
    assert compared(network, before, after).shape == truth.shape


def test_muon_takes_the_hidden_matrices_and_the_codec_does_not_learn():
    network = tiny()
    network.begin(repeat(pairs()), 0.1)
    muon, adamw = (
        [weight for group in each.param_groups for weight in group["params"]]
        for each in network.optimizers()
    )
    assert {tuple(weight.shape) for weight in muon} == {(96, 32), (32, 32), (128, 32), (32, 128)}
    assert {*muon, *adamw} == set(network.parameters()) - set(network.codec.parameters())


def test_real_masks_survive_the_small_codec(data):
    masks, codec = real_masks(data / "levir-cd-256"), SmallCodec()
    assert f1(codec.decode(codec.encode(masks)), masks) > 97
    torch.manual_seed(0)
    codec.fit(repeat(synthetic_masks(8, 64, torch.Generator().manual_seed(1))), 2)
    assert f1(codec.decode(codec.encode(masks)), masks) > 97
    assert 0.5 < codec.encode(masks).std() < 2


def test_a_real_mask_survives_the_vae_even_under_fp16(data):
    cached = try_to_load_from_cache(Vae.REPOSITORY, "diffusion_pytorch_model.safetensors")
    need(cached, f"{Vae.REPOSITORY} is not in the Hugging Face cache")
    mask, vae = real_masks(data / "levir-cd-256")[2:3, :, :128, :128], Vae(pretrained=True).train()
    with torch.autocast("cpu", torch.float16):
        latent = vae.encode(mask)
        logits = vae.decode(latent)
    assert (latent.shape, latent.dtype) == ((1, 4, 16, 16), torch.float32)
    assert f1(logits, mask) > 99
    assert not logits.requires_grad
    assert not any(part.training for part in vae.modules())


def test_the_papers_recipe_has_the_published_size():
    model = make_config(Path(__file__).parents[2] / "jobs/train-changeflow-paper.yaml", {}).model
    with torch.device("meta"):
        network = build(model.name, model.args, 3, pretrained=False)
    assert sum(map(torch.numel, network.state_dict().values())) == pytest.approx(403e6, rel=0.02)


def test_heads_that_do_not_share_the_width_are_refused():
    with pytest.raises(JobError, match="multiple of heads"):
        tiny(heads=5)
