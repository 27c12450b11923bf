"""vec2wav 2.0, HiFi-GAN and BigVGAN against the originals' stored outputs. See `test_reference.py`."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, REFERENCE, TESTS, on_device
from reference.make_weights import build
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.data.prompts import PromptedBatch
from vocnb.dsp.features import RECIPES
from vocnb.infer.load import import_checkpoint, read_model
from vocnb.layers.convolution import Conv1d
from vocnb.losses.spectral import stft_losses
from vocnb.models.vec2wav.tokens import look_up
from vocnb.systems.registry import settings_from
from vocnb.systems.vec2wav import Vec2WavSystem


def cases(folders):
    return pytest.mark.parametrize("case", sorted(folders), ids=lambda case: case.name)


converters = cases(file.parent for file in REFERENCE.glob("*/config.yml") if "frontend_params" in file.read_text())
vocoders = cases((TESTS / "reference-vocoders").glob("*/"))


def close(ours, theirs):
    "The reference's tolerance: the largest error over the largest value."
    assert_close(
        ours.detach().to(theirs.device).reshape(theirs.shape), theirs, rtol=0, atol=1e-4 * float(theirs.abs().max())
    )


def weights_of(case):
    return build(json.loads((case / "keys.json").read_text()))


@pytest.fixture
def io(case):
    return load_file(case / "io.safetensors")


@pytest.fixture
def folder(case, io, tmp_path):
    torch.save(weights_of(case), tmp_path / "generator.ckpt")
    np.save(tmp_path / "codebook.npy", io["codebook"].numpy())
    return import_checkpoint(tmp_path / "generator.ckpt", tmp_path / "model", case / "config.yml")


@pytest.fixture(params=["kernel", "plain"])
def path(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(Conv1d, "forward", Conv1d.plain)


@converters
def test_synthesis(case, io, folder, path):
    model, seen = vocnb.load(folder, DEVICE, "fp32"), {}
    close(model.vocode(io["infer.indices"], io["infer.prompt"]).samples, io["infer.wave"])

    front, rung = model.network.frontend, model.network.backend.rungs[0]
    inside = dict(prenet=front.prenet[-1], encoder1=front.first, encoder2=front.second, mel=front.mel)
    inside |= dict(conv_pre=model.network.backend.input, up0=rung.upsample, resblock0=rung.blocks[0])
    for name, module in (inside | dict(act0=rung.blocks[0].layers[0].snake)).items():
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.clone()}))
    front.embed.register_forward_pre_hook(lambda _, given: seen.update(vectors=given[0]))
    codebook, io = model.network.codebook, on_device(io)
    model.network(look_up(codebook, io["infer.indices"]), io["infer.prompt"])
    assert len(seen) == 9
    for name, output in seen.items():
        close(output if name in ("vectors", "encoder1", "encoder2", "mel") else output.mT, io[f"infer.{name}"])


@converters
def test_a_padded_row_is_that_row_alone(case, io, folder):
    network, io = vocnb.load(folder, DEVICE).network, on_device(io)
    vectors = look_up(network.codebook, io["step.indices"])
    wave, mel = network(vectors, io["step.prompt"], None, io["padded.lengths"], io["padded.prompt_lengths"])
    close(mel[1, : io["alone.mel"].shape[1]], io["alone.mel"])
    close(wave[1, : io["alone.wave"].shape[2]], io["alone.wave"])
    # The original's padded outputs are right only for the row that has no padding.
    close(mel[0], io["padded.mel"][0])
    close(wave[0], io["padded.wave"][0])


@converters
@pytest.mark.parametrize("regenerate", [False, True])
def test_training_step(case, io, folder, path, regenerate):
    stored, io = read_model(folder), on_device(io)
    settings = replace(settings_from(Vec2WavSystem, stored, None), regenerate=regenerate)
    system, hop = Vec2WavSystem(settings).to(DEVICE).eval(), settings.features.hop_length
    parts = {f"generator.{name}": each for name, each in stored.weights.items()} | stored.training["parts"]
    assert system.load_state_dict(parts, strict=False) == (["mel_mean", "mel_std"], [])

    (count, frames, _), length = io["step.indices"].shape, io["step.wave"].shape[2]
    crops = zip(io["step.wave_target"], io["step.offsets"] * hop, strict=True)
    real = torch.stack([row[start : start + length] for row, start in crops])
    lengths = torch.full([count], frames), torch.full([count], io["step.prompt"].shape[1])
    inputs = io["step.indices"], None, io["step.prompt"], lengths[1], io["step.offsets"]
    batch = PromptedBatch(real, io["step.mel_target"].mT, lengths[0], [], [0] * count, *inputs, 1, frames)
    system.generator.frontend.mel.register_forward_hook(lambda _, __, mel: close(mel, io["step.mel"]))

    names = dict(frontend_mel="frontend_mel_pred", scales="msd", periods="mpd")
    updates = system.updates(batch.to(DEVICE), 2)
    for part in ("generator", "discriminator"):
        update, module = next(updates), system.get_submodule(part)
        close(update.pred, io["step.wave"])
        close(total := sum(update.losses.values()), io[f"loss.{part}"])
        for name, loss in update.losses.items():
            weight = getattr(settings.losses, name).weight if part == "generator" else 1
            close(loss / weight, io[f"loss.{names.get(name, name)}"])
        total.backward(inputs=list(module.parameters()))
        for name, child in (
            (name, child) for name, child in module.named_children() if name != "spectra"
        ):  # it has none
            norm = torch.cat([each.grad.flatten() for each in child.parameters()]).double().norm()
            close(norm.float(), io[f"grad_norm.{names.get(name, name)}"])

    fake = io["step.wave"][:, 0]
    close(settings.losses.mel_features(settings.features)(real), io["step.loss_mel_of_target"])
    convergence, magnitude = stft_losses(fake, real, settings.losses.stft_resolutions)
    close(convergence, io["loss.stft_convergence"])
    close(magnitude, io["loss.stft_log_magnitude"])

    judges = [f"msd{n}" for n in range(settings.discriminator.scales)]
    judges += [f"mpd{n}" for n in range(len(settings.discriminator.periods))]
    for side, verdicts in zip(("real", "fake"), system.discriminator(real, fake)[:2], strict=True):
        for name, verdict in zip(judges, verdicts, strict=True):
            close(verdict[-1].unflatten(0, (count, -1))[:, :, 0].mT, io[f"disc.{side}.{name}"])
            close(torch.stack([each.abs().mean() for each in verdict]), io[f"disc.{side}.{name}.layer_abs_mean"])


@converters
def test_the_front_ends_target(case, io, folder):
    "Our frames are the original's, placed on their hops: its first is our second, but for 11 samples."
    wave, ours = io["step.wave_target"][0], read_model(folder).features
    close(RECIPES["vec2wav"](wave).T, io["fbank"])
    close(ours(F.pad(wave, (ours.hop_length - ours.lead, 0))).T[1 : 1 + len(io["fbank"])], io["fbank"])


@converters
def test_the_published_layout_loads(case, tmp_path, caplog):
    tree = json.loads((case / "keys-full.json").read_text())
    shapes = {
        part: {
            name: torch.ones(1).expand(shape or ()) if shape else torch.tensor(1)
            for name, shape in each.items()
            if "filter" not in name
        }
        for part, each in tree["model"].items()
    }
    torch.save({"model": shapes}, tmp_path / "generator.ckpt")
    shutil.copy(case / "config-full.yml", tmp_path / "config.yml")
    stored = read_model(tmp_path / "generator.ckpt")
    assert "takes vectors and not audio" in caplog.text
    with torch.device("meta"):
        system = Vec2WavSystem(settings_from(Vec2WavSystem, stored, None))
    theirs = {f"generator.{name}": each for name, each in stored.weights.items()} | stored.training["parts"]
    ours = {name: each.shape for name, each in system.state_dict().items() if "." in name}
    assert ours == {name: each.shape for name, each in theirs.items()}


@vocoders
def test_mel_vocoders(case, io, tmp_path, path):
    torch.save(weights_of(case), tmp_path / "g_00000000")
    shutil.copy(case / "config.json", tmp_path)
    model = vocnb.load(import_checkpoint(tmp_path / "g_00000000", tmp_path / "model"), DEVICE, "fp32")
    close(model.definition(io["audio"]), io["mel"])
    close(model.vocode(mel := vocnb.Mel.of(io["mel"], model.definition)).samples, io["wave"])
    close(torch.cat([chunk.samples for chunk in model.stream(mel, chunk_frames=5)]), io["wave"])
