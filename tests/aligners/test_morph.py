import hashlib
import json
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from raycd.aligners.dense import Frame, positions
from raycd.aligners.morph import Morph
from raycd.aligners.morph.blends import adain, slerp
from raycd.core.errors import JobError
from raycd.detectors.identity import weights_digest
from tests.aligners.diffusion import QUICK, tiny_pipeline

pytest.importorskip("peft")
UNET = "unet/diffusion_pytorch_model.safetensors"
COMMIT = "c0" * 20


def frame(seed, height=32, width=32):
    coarse = torch.rand(1, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
    pixels = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")[0]
    return Frame(pixels, torch.ones(height, width, dtype=torch.bool))


PAIR = frame(1), frame(2)


def between(bridge, pair=PAIR):
    return torch.stack([one.pixels for one in bridge.frames(*pair)[1:-1]])


def latents(bridge):
    return bridge.diffusion.encode(torch.stack([one.pixels for one in PAIR]))


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.fixture(scope="module")
def morph(folder):
    return Morph.find(str(folder), **QUICK)


@pytest.fixture(scope="module")
def bridge(morph):
    return morph.load("cpu")


@pytest.fixture(scope="module")
def expected(morph):
    return between(morph.load("cpu"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    """A hub on loopback, whose model raycd-test/tiny is `copy`, and an empty cache."""
    state = SimpleNamespace(asked=[], commit=COMMIT)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            state.asked.append(self.path)
            model, _, rest = self.path.partition("/resolve/")
            file = copy / rest.partition("/")[2]
            status, error = {
                "/raycd-test/tiny": (200, "") if file.is_file() else (404, "EntryNotFound"),
                "/raycd-test/gated": (403, "GatedRepo"),
            }.get(model, (401, "RepoNotFound"))
            body = b"" if error else file.read_bytes()
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", state.commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state
        server.shutdown()


@pytest.mark.parametrize(
    ("prediction", "gain", "error"), [("epsilon", 0.1, 0.03), ("v_prediction", 1, 0.07)]
)
def test_inversion_then_sampling_returns_the_latent(copy, prediction, gain, error):
    edit(copy / "scheduler/scheduler_config.json", prediction_type=prediction)
    bridge = Morph.find(str(copy), lora_steps=0).load("cpu")
    diffusion, ends = bridge.diffusion, latents(bridge)
    # An untrained U-Net is rough, and predicting noise magnifies that up to 13 times.
    diffusion.unet.conv_out.weight.mul_(gain)
    noises = diffusion.invert(ends, 50)
    assert (noises - ends).norm() > 0.5 * ends.norm()
    assert (diffusion.sample(noises, 50) - ends).norm() < error * ends.norm()


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_a_perfect_denoiser_inverts_gaussian_latents_to_unit_noise(bridge, prediction):
    kept = (1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2).cumprod(0)

    def unet(noisy, time, _):  # the best that can be known of latents with a spread of 0.5
        signal, rest = kept[time].sqrt(), (1 - kept[time]).sqrt()
        clean, noise = (k * noisy / (signal**2 / 4 + rest**2) for k in (signal / 4, rest))
        guess = noise if prediction == "epsilon" else signal * noise - rest * clean
        return SimpleNamespace(sample=guess)

    schedule = bridge.diffusion.schedule | {"prediction_type": prediction}
    diffusion = replace(bridge.diffusion, unet=unet, schedule=schedule)
    ends = latents(bridge)
    noises = diffusion.invert(ends, 50)
    torch.testing.assert_close(noises, 2 * ends, rtol=0.03, atol=1e-5)
    torch.testing.assert_close(diffusion.sample(noises, 50), ends, rtol=0.08, atol=1e-5)


@pytest.mark.parametrize("size", [(32, 32), (37, 61), (1, 1), (2, 300)])
def test_the_ends_are_the_inputs_and_the_frames_between_have_their_size(bridge, size):
    first, last = frame(1, *size), frame(2, *size)
    frames = bridge.frames(first, last)
    assert len(frames) == 5 and frames[0] is first and frames[-1] is last
    for one in frames:
        assert one.pixels.shape == (3, *size) and one.pixels.dtype == torch.float32
        assert one.pixels.min() >= 0 and one.pixels.max() <= 1 and one.clear.all()


@pytest.mark.parametrize("size", [(21, 27), (75, 131)])
def test_working_at_the_models_size_moves_nothing(morph, size):
    bridge = replace(morph, lora_steps=0, adain=False).load("cpu")
    seen = []
    bridge.diffusion = SimpleNamespace(  # networks that give back what they get
        **{name: getattr(bridge.diffusion, name) for name in ("size_for", "prompt", "unet")},
        **dict.fromkeys(("decode", "invert", "sample"), lambda given, *_, **__: given),
        encode=lambda pictures: seen.append(pictures.shape[-2:]) or pictures,
    )
    blank = frame(0, *size)
    ramps = replace(blank, pixels=positions(blank.pixels)[[0, 1, 1]] / 200)
    moved = 200 * (between(bridge, (ramps, ramps)) - ramps.pixels)[..., 6:-6, 6:-6]
    assert moved.abs().max() < 0.1  # px
    assert seen[0][0] < seen[0][1] and seen[0].numel() == pytest.approx(32 * 32, rel=0.15)


def test_frames_between_are_clear_where_both_ends_are(bridge):
    first, last = frame(1), frame(2)
    first.clear[:8], last.clear[:, :8] = False, False
    middle = bridge.frames(first, last)[2]
    assert middle.clear[8:, 8:].all() and middle.clear.sum() == 24 * 24
    torch.testing.assert_close(middle.pixels[:, 0, 0], middle.pixels[:, 8:, 8:].mean((1, 2)))
    first.clear[:] = False
    frames = bridge.frames(first, last)
    assert len(frames) == 5 and not frames[2].clear.any() and frames[2].pixels.isfinite().all()


def test_each_lora_lowers_its_loss_and_learns_from_its_own_image_alone(morph):
    bridge = replace(morph, rank=16).load("cpu")
    ends = latents(bridge)

    def losses():
        random = torch.Generator().manual_seed(7)  # noises that the fit has not seen
        with torch.no_grad(), bridge.loras.mixed(torch.tensor([0.0, 1.0])):
            return sum(bridge.diffusion.loss(ends, random) for _ in range(4))

    before = losses()
    with bridge.loras.fitted(ends, 12):
        gains = before - losses()
    with bridge.loras.fitted(ends * torch.tensor([1, -5]).view(2, 1, 1, 1), 12):
        with_another_last = before - losses()
    assert (gains > 5e-4).all()
    assert with_another_last[0] == gains[0] and with_another_last[1] < gains[1]


@pytest.mark.parametrize("off", [{"lora_steps": 0}, {"attention": 0}, {"adain": False}], ids=str)
def test_turning_off_a_part_changes_the_middle_frame(morph, expected, off):
    other = replace(morph, **off)
    assert (between(other.load("cpu"))[1] - expected[1]).abs().max() > 1e-3
    assert other.digest != morph.digest


def test_turning_off_slerp_changes_the_middle_frame_unless_adain_rescales_it(morph, expected):
    def frames(**off):
        return between(replace(morph, **off).load("cpu"))

    assert (frames(slerp=False, adain=False) - frames(adain=False))[1].abs().max() > 1e-3
    # Halfway, the arc and the line differ by a factor alone.
    early, middle, _ = (frames(slerp=False) - expected).abs().amax((1, 2, 3))
    assert middle < 1e-4 and early > 1e-3
    assert replace(morph, slerp=False).digest != morph.digest


def test_slerp_keeps_length_and_adain_takes_statistics_from_between_the_ends():
    ends = torch.randn(2, 4, 8, 8, generator=torch.Generator().manual_seed(0))
    ends, shares = ends / ends.flatten(1).norm(dim=1).view(2, 1, 1, 1), torch.tensor([0, 0.25, 1])
    arc = slerp(ends, shares)
    torch.testing.assert_close(arc[[0, 2]], ends)
    torch.testing.assert_close(arc[1].norm(), torch.tensor(1.0))
    matched = adain(arc, torch.stack([ends[0], 5 * ends[0] + 4]), shares)[1]
    torch.testing.assert_close(matched.std((1, 2)), 2 * ends[0].std((1, 2)))
    torch.testing.assert_close(matched.mean((1, 2)), 2 * ends[0].mean((1, 2)) + 1)


def test_a_frame_depends_on_its_place_and_not_on_direction_or_batch(morph, bridge, expected):
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(between(bridge, PAIR[::-1]).flip(0), expected, **close)
    many = between(replace(morph, frames=13).load("cpu"))
    torch.testing.assert_close(many[2::3], expected, **close)
    assert len(replace(morph, frames=2).load("cpu").frames(*PAIR)) == 2


def test_a_pair_leaves_no_trace_even_when_it_is_stopped(morph, expected):
    ticks = SimpleNamespace(count=0, last=None)

    def tick():
        ticks.count += 1
        if ticks.count == ticks.last:
            raise CancelledError

    random = torch.get_rng_state()
    bridge = morph.load("cpu", tick)
    networks = torch.nn.ModuleList([bridge.diffusion.unet, bridge.diffusion.vae])
    before = weights_digest(networks)
    bridge.frames(frame(3, 20, 40), frame(4, 20, 40))
    assert ticks.count == 2 + 2 + 3 + 3 + 3  # encode, fit, invert, sample, decode
    for last in (4, 6, 9):
        ticks.count, ticks.last = 0, last
        with pytest.raises(CancelledError):
            bridge.frames(frame(3), frame(4))
        assert weights_digest(networks) == before
    assert between(bridge).equal(expected) and weights_digest(networks) == before
    assert torch.get_rng_state().equal(random)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_mode_and_seed_do_not_show(morph, expected, mode):
    with torch.random.fork_rng(devices=[]), mode():
        torch.manual_seed(5)
        assert between(morph.load("cpu")).equal(expected)


def test_threads_can_share_a_bridge(bridge, expected):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(between, [bridge] * 3, [PAIR, (frame(3), frame(4)), PAIR]))
    assert found[0].equal(expected) and found[2].equal(expected)


def test_a_unet_in_bf16_gives_nearly_the_same_frames(morph, expected, monkeypatch):
    monkeypatch.setattr("raycd.aligners.morph.diffusion._precision", lambda _: torch.bfloat16)
    found = between(morph.load("cpu"))
    assert 0 < (found - expected).abs().mean() < 0.01


@pytest.mark.parametrize("settings", [{}, {"lora_steps": 0, "frames": 12}], ids=str)
def test_the_estimate_is_what_a_pair_takes(morph, settings):
    morph = replace(morph, **settings)
    bridge = morph.load("cpu")
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        bridge.frames(frame(1, 50, 50), frame(2, 50, 50))
    assert morph.flops(50) == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_the_digest_follows_the_weights_and_not_the_path(morph, copy):
    edit(copy / "unet/config.json", _name_or_path="elsewhere")
    moved = pickle.loads(pickle.dumps(Morph.find(str(copy), **QUICK)))
    assert moved.digest == morph.digest
    save_file({name: 2 * value for name, value in load_file(copy / UNET).items()}, copy / UNET)
    assert Morph.find(str(copy), **QUICK).digest != morph.digest
    with pytest.raises(JobError, match="same folder at that path on every machine"):
        moved.load("cpu")


@pytest.mark.parametrize(
    "saving",
    [
        {"variant": "fp16"},
        {"variant": "fp16", "max_shard_size": "20KB"},
    ],
    ids=str,
)
def test_variants_and_shards_load(tmp_path, expected, saving):
    folder = tiny_pipeline(tmp_path, **saving)
    assert not (folder / UNET).exists()
    assert between(Morph.find(str(folder), **QUICK).load("cpu")).equal(expected)


def test_a_folder_that_older_libraries_wrote_loads(copy, expected):
    def rename(file, name_for):
        save_file({name_for(k): v for k, v in load_file(file).items()}, file, {"format": "pt"})

    def old(name):
        for pair in {
            "to_q": "query",
            "to_k": "key",
            "to_v": "value",
            "to_out.0": "proj_attn",
        }.items():
            name = name.replace(*pair)
        return name

    rename(copy / "vae/diffusion_pytorch_model.safetensors", old)
    text = copy / "text_encoder/model.safetensors"
    rename(text, lambda name: "text_model." + name.removeprefix("text_model."))
    (copy / "tokenizer/tokenizer.json").unlink()
    (copy / "tokenizer/vocab.json").write_text('{"<|startoftext|>": 0, "<|endoftext|>": 1}')
    (copy / "tokenizer/merges.txt").write_text("#version: 0.2\n")
    assert between(Morph.find(str(copy), **QUICK).load("cpu")).equal(expected)


def test_a_hub_id_is_pinned_and_then_needs_no_connection(
    hub, copy, morph, expected, monkeypatch, tmp_path, capfd
):
    edit(copy / "model_index.json", safety_checker=["stable_diffusion", "Checker"])
    found = Morph.find("raycd-test/tiny", **QUICK)
    assert found.digest == morph.digest
    assert not [path for path in hub.asked if "safety" in path or ".bin" in path or "fp16" in path]
    hub.asked.clear()
    assert Morph.find("raycd-test/tiny", **QUICK) == found and not hub.asked

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "worker"))
    assert between(found.load("cpu")).equal(expected)
    assert hub.asked and all(f"/resolve/{COMMIT}/" in path for path in hub.asked)
    assert capfd.readouterr().err == ""


def test_a_wrong_model_on_the_hub_is_refused_before_its_weights_are_fetched(hub, copy):
    edit(copy / "unet/config.json", in_channels=9)
    with pytest.raises(JobError, match="inpainting"):
        Morph.find("raycd-test/tiny")
    assert not [path for path in hub.asked if "safetensors" in path]


def test_the_hubs_refusals_give_their_remedies(hub, copy, monkeypatch):
    with pytest.raises(JobError, match=r"gated\. Accept its terms"):
        Morph.find("raycd-test/gated")
    with pytest.raises(JobError, match="Check the name, and run `hf auth login`"):
        Morph.find("raycd-test/unknown")
    (copy / UNET).unlink()
    with pytest.raises(JobError, match="no pickled weights"):
        Morph.find("raycd-test/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(JobError, match=r"not in the cache .* with a connection"):
        Morph.find("raycd-test/other")


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, copy, monkeypatch):
    monkeypatch.chdir(copy.parent)
    for name in ("copy/missing", "/no/such/folder", "plain"):
        with pytest.raises(JobError, match="There is no folder"):
            Morph.find(name)
    assert not hub.asked


@pytest.mark.parametrize(
    ("spoil", "remedy"),
    [
        (lambda f: (f / "model_index.json").unlink(), "not a whole diffusers pipeline"),
        (lambda f: (f / "model_index.json").write_text("{"), "download it again"),
        (lambda f: edit(f / "model_index.json", text_encoder_2=["a", "B"]), "1.x or 2.x"),
        (lambda f: edit(f / "model_index.json", unet=[None, None]), "1.x or 2.x"),
        (lambda f: (f / UNET).rename((f / UNET).with_suffix(".bin")), "save_pretrained"),
        (lambda f: shutil.rmtree(f / "tokenizer"), "no vocabulary"),
        (lambda f: (f / UNET).write_bytes(b"cut short"), "download it again"),
        (lambda f: save_file(dict([load_file(f / UNET).popitem()]), f / UNET), "it again"),
    ],
)
def test_a_folder_that_cannot_morph_gives_the_remedy(copy, spoil, remedy):
    spoil(copy)
    with pytest.raises(JobError, match=remedy):
        Morph.find(str(copy)).load("cpu")


def test_a_checkpoint_a_wrong_setting_and_a_missing_extra_give_the_remedy(folder, monkeypatch):
    with pytest.raises(JobError, match="from_single_file"):
        Morph.find(str(folder / UNET))
    for name, value in {"frames": 1, "steps": 1000, "rank": 0, "attention": 60}.items():
        with pytest.raises(JobError, match=f"{name}: {value}. Give"):
            Morph.find(str(folder), **{name: value})
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(JobError, match=r"pip install '.\[morph\]'"):
        Morph.find(str(folder))


def test_finding_a_model_imports_none_of_the_libraries_that_run_it(folder):
    code = (
        f"import sys; from raycd.aligners.morph import Morph; Morph.find({str(folder)!r}).digest; "
        "assert not {'diffusers', 'transformers', 'peft', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
