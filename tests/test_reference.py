"""Our outputs against the originals', stored for small random weights.

`VOCNB_REFERENCE` names another folder of cases in the same layout. A case's files tell its system.
"""

import shutil
from dataclasses import replace

import pytest
import torch
from conftest import DEVICE, REFERENCE, TESTS, close, on_device
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.core.typed import read_settings
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.dsp.wavelets import dwt, idwt
from vocnb.infer.load import import_checkpoint, read_model
from vocnb.infer.original_fregrad import convert
from vocnb.prob.ddpm import diffuse
from vocnb.systems.fregrad import FreGradSystem
from vocnb.systems.registry import settings_from

FREGRAD = sorted(path.parent for path in REFERENCE.glob("*/stats_priorgrad"))


@pytest.fixture(scope="module", params=FREGRAD, ids=lambda path: path.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def io(case):
    return load_file(case / "io.safetensors")


@pytest.fixture(scope="module")
def imported(case, tmp_path_factory):
    return import_checkpoint(case / "weights.pt", tmp_path_factory.mktemp("model"), case / "config.json")


def with_settings(imported, **changes):
    stored = read_model(imported)
    stored = replace(stored, architecture=stored.architecture | changes)
    return FreGradSystem.vocoder.from_stored(stored, imported, DEVICE, "fp32")


def test_features_and_priors(imported, io):
    model = vocnb.load(imported, "cpu")
    for wav, audio, mel in zip(io["wav"], io["audio"], io["mel"], strict=True):
        levelled = model.definition.analyse(vocnb.Audio(wav, model.rate))[0][: len(audio)]
        close((levelled, model.definition(levelled)), (audio, mel))
    close(dwt(io["audio"][:, None]), io["bands"])
    close(model.network.prior(io["mel"]), io["prior_published"])
    close(with_settings(imported, filter_prior=False).network.prior(io["mel"].to(DEVICE)), io["prior_unfiltered"])


@pytest.mark.parametrize("form", ["plain", "forward"])
def test_network(imported, io, form):
    network, io = vocnb.load(imported, DEVICE).network, on_device(io)
    close(network.step_embedding.table, io["step_table"])
    head = io["mel_up_head"]
    close(network.upsample(io["mel"][:1], io["prior_published"][:1]).mT[..., : head.shape[-1]], head)
    close(getattr(network, form)(io["noisy"], io["mel"], io["t"]), io["pred"])
    close(getattr(network, form)(io["noisy"][:1], io["mel"][:1], io["t_frac"]), io["pred_frac"])


def test_training_step(imported, io):
    stored, io = read_model(imported), on_device(io)
    system = FreGradSystem(settings_from(FreGradSystem, stored, None)).to(DEVICE)
    system.denoiser.load_state_dict(stored.weights)
    close(system.levels, io["noise_level"])
    noise = io["eps"] * system.denoiser.noise_scale(io["prior_published"])
    close(diffuse(io["bands"], noise, system.levels[io["t"], None, None])[0], io["noisy"])

    losses = system.denoise(io["audio"], io["mel"], io["t"], io["eps"]).losses
    close(losses["error"], io["loss_mse"])
    close(losses["stft_low"] / 0.1, io["loss_mag_low"])
    close(losses["stft_high"] / 0.1, io["loss_mag_high"])
    close(total := sum(losses.values()), io["loss"])
    total.backward()
    close(torch.nn.utils.get_total_norm([weight.grad for weight in system.parameters()]), io["grad_norm"])


def sampled(model, io, method, **options):
    def noise(draw, positions):
        draws.add(draw)
        return io["sample_eps"][draw, 0].T.reshape(io["mel"].shape[-1], -1)[positions]

    draws = set()
    if method == "bands":
        bands = torch.cat([part for _, part in model.bands([[io["mel"][0]]], noise, **options)])
        return bands.flatten(0, 1).T[None], len(draws)
    return model.vocode(vocnb.Mel.of(io["mel"][0], model.definition), noise=noise, **options).samples[None]


@pytest.mark.parametrize(("suffix", "limit"), [("published", {"band_limit": 1}), ("sqrt2", {})])
def test_sampling(imported, io, suffix, limit):
    model = with_settings(imported, inference_noise_schedule=io["fast_betas"].tolist(), cutoff_filter=False, **limit)
    close(torch.tensor([step.position for step in model.network.config.reverse_steps()[::-1]]), io["fast_steps"])
    bands, draws = sampled(model, io, "bands")
    assert draws == len(io["fast_betas"])
    close(bands, io[f"fast_bands_{suffix}"])
    close(idwt(bands)[:, 0], io[f"fast_wave_{suffix}"])
    close(sampled(model, io, "vocode"), io[f"fast_wave_{suffix}"].clamp(-1, 1))
    close(sampled(with_settings(imported, **limit), io, "bands")[0], io[f"slow_bands_{suffix}"], atol=5e-3)


def test_inference_command(imported, io):
    wave = sampled(with_settings(imported, band_limit=1), io, "vocode")
    close(wave, io["slow_wave_published"].clamp(-1, 1), atol=5e-3)


def test_published_size_imports(case):
    shapes = read_settings(case / "keys-full.json")
    checkpoint = {"model": {name: torch.zeros(shape) for name, shape in shapes.items()}}
    stored = convert(checkpoint, [case / "weights.pt"], read_settings(case / "config-full.json"))
    assert "1.78M" in repr(FreGradSystem.vocoder.from_stored(stored, "published", "cpu", None))


def test_six_steps_are_the_authors():
    stored = load_file(TESTS / "reference/fregrad/io.safetensors")
    config = vocnb.load(TESTS / "reference/fregrad/weights.pt").network.config
    assert list(config.sampling_schedule(6)) == stored["fast_betas"].tolist()


@pytest.mark.parametrize("through_import", [False, True])
def test_training_goes_on_with_the_originals_optimiser(case, tmp_path, through_import):
    # Moments that are functions of their own weight show that each reaches the right parameter.
    checkpoint = torch.load(case / "weights.pt")
    weights = [weight for name, weight in checkpoint["model"].items() if "dwt." not in name]
    checkpoint["optimizer"]["state"] = {
        number: {"step": checkpoint["step"], "exp_avg": weight / 8, "exp_avg_sq": weight**2}
        for number, weight in enumerate(weights)
    }
    torch.save(checkpoint, init := tmp_path / "weights.pt")
    shutil.copytree(case / "stats_priorgrad", tmp_path / "stats_priorgrad")
    if through_import:
        init = import_checkpoint(init, tmp_path / "model")

    learn = vocnb.learner("fregrad", DEMO_CORPUS, out=tmp_path / "run", init=init, sample_clips=0, valid_batches=1)
    (adam,) = learn.optimizers["denoiser"]
    for weight in learn.model.parameters():
        assert_close((adam.state[weight]["exp_avg"], adam.state[weight]["exp_avg_sq"]), (weight / 8, weight**2))
    learn.fit_steps(checkpoint["step"] + 2)
    assert {int(state["step"]) for state in adam.state.values()} == {checkpoint["step"] + 2}
    assert vocnb.learner("fregrad", DEMO_CORPUS, out=tmp_path / "run", init=init).step == checkpoint["step"] + 2


def test_chunks_and_batches_survive_fifty_untrained_steps(imported, io):
    # Random weights multiply a rounding error by thousands, so this is the hardest case for the 1e-4 promise.
    model = vocnb.load(imported, DEVICE, "fp32")
    mel = vocnb.Mel.of(io["mel"][0].repeat(1, 8), model.definition)
    whole = model.vocode(mel).samples
    close(torch.cat([chunk.samples for chunk in model.stream(mel, chunk_frames=30)]), whole)
    close(model.vocode([mel[:, :7], mel])[1].samples, whole)
