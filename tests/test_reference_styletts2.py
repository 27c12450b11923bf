"""StyleTTS 2 against the original's stored outputs. See `test_reference.py`."""

import json
import shutil
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, REFERENCE, TESTS
from reference.make_weights import build
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.core.typed import read_settings
from vocnb.infer.load import import_checkpoint
from vocnb.layers.convolution import Conv1d
from vocnb.models.styletts2.predictor import spread, whole_durations
from vocnb.prob.edm import karras_levels
from vocnb.text.alphabets import STYLETTS2_SYMBOLS, token_ids
from vocnb.text.script import Sentence, Word

CASES = sorted(file.parent for file in REFERENCE.glob("*/plbert.yml") if not file.with_name("asr.yml").exists())


def close(ours, theirs):
    "The reference's tolerance: the largest error over the largest value."
    assert_close(
        ours.detach().to(theirs.device).reshape(theirs.shape), theirs, rtol=0, atol=1e-4 * float(theirs.abs().max())
    )


def near(ours, theirs):
    "Its tolerance for what depends on the original's float32 phase."
    assert (ours.to(theirs.device).reshape(theirs.shape) - theirs).norm() <= 2e-2 * theirs.norm()


@lru_cache(maxsize=1)
def imported(case):
    with TemporaryDirectory() as folder:
        torch.save(build(json.loads((case / "keys.json").read_text())), checkpoint := Path(folder, "epoch_2nd.pth"))
        return vocnb.load(import_checkpoint(checkpoint, Path(folder, "model"), case / "config.yml"), DEVICE)


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    yield request.param
    imported.cache_clear()


@pytest.fixture
def io(case):
    return load_file(case / "io.safetensors", DEVICE)


@pytest.fixture(params=["kernel", "plain"])
def network(case, request, monkeypatch):
    network = imported(case).network
    if request.param == "plain":
        monkeypatch.setattr(Conv1d, "forward", Conv1d.plain)  # and with gradients on, nothing else is fused
    with torch.set_grad_enabled(request.param == "plain"):
        yield network


def test_text_and_style(network, io):
    close(network.text_encoder(io["text.tokens"]).mT, io["text.encoded"])
    close(network.bert(io["text.tokens"]), io["text.bert"])
    close(network.predictor.input(io["text.bert"]).mT, io["text.bert_projected"])
    close(network.style_of(io["style.mel"]), io["style.vector"])


def test_prosody(network, io):
    predictor, style = network.predictor, io["prosody.style"].chunk(2, 1)[1]
    close(predictor.encode(io["text.bert"], style), io["prosody.encoded"])
    close(logits := predictor.duration_logits(io["prosody.encoded"]), io["prosody.duration_logits"])
    assert whole_durations(logits).tolist() == io["prosody.durations"].tolist()
    pitch, energy = predictor.contours(spread(io["prosody.encoded"], whole_durations(logits)), style)
    close(pitch, io["prosody.f0"])
    close(energy, io["prosody.energy"])


def test_decoder(network, io):
    decoder, seen = network.decoder, {}
    mixer = F.normalize(decoder.source.mixer.weight.detach())[0]
    near(decoder.source(io["decoder.f0"], io["decoder.noise"].float() @ mixer), io["decoder.source"])
    excitation = decoder.excitation(io["decoder.source"])
    if "decoder.source_stft" in io:
        ours, excitation = excitation, io["decoder.source_stft"].mT
        close(*(torch.view_as_real(torch.polar(*each.chunk(2, 2))) for each in (ours, excitation)))

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: seen.update({name: output.clone()}))
        for name, module in dict(encode=decoder.trunk.first, hidden=decoder.trunk).items()
    ]
    text, style = spread(io["text.encoded"].mT, io["prosody.durations"].long()), io["prosody.style"].chunk(2, 1)[0]
    wave = decoder(text, io["decoder.f0"], io["prosody.energy"], style, excitation)
    for hook in hooks:
        hook.remove()
    close(seen["encode"].mT, io["decoder.encode"])
    close(seen["hidden"].mT, io["decoder.hidden"])
    close(wave, io["decoder.wave"])


def noise_of(io):
    return torch.cat([io["sample.noise"][None], io["sample.step_noise"]])[:, :, 0]


def test_diffusion(network, io):
    given = dict(meaning=io["text.bert"], reference=io["style.vector"])
    assert_close(torch.tensor(karras_levels(len(noise_of(io)))), io["sample.sigmas"][:-1].cpu())
    for guidance, name in (1, "out"), (2, "out_scale2"):
        close(
            network.denoiser(io["denoise.x"][0], io["denoise.sigma"], guidance=guidance, **given), io[f"denoise.{name}"]
        )
        close(network.denoiser.sample(noise_of(io), guidance=guidance, **given), io[f"sample.{name}"])


def test_say_is_the_authors_notebook(case, io, monkeypatch):
    model, tokens, styles = imported(case), io["text.tokens"][0].tolist(), []
    config, noise = model.network.config, noise_of(io)[:, 0].cpu()
    assert tokens[0] == 0 and not config.habits.closing_pad
    # The case's tokens are random, so they are given as ids. Its noise replaces ours.
    monkeypatch.setattr("vocnb.infer.drafts.token_ids", lambda *_: tokens[1:])
    monkeypatch.setattr(model, "_sentences", lambda *_: iter([Sentence((Word("", "a", "a" * len(tokens[1:])),))]))
    monkeypatch.setattr(torch, "randn", lambda *shape, generator: noise if len(shape) == 1 else torch.zeros(shape))
    decode = model.network.decoder.forward
    monkeypatch.setattr(model.network.decoder, "forward", lambda *given: styles.append(given[3]) or decode(*given))

    speech = model.say("", io["style.vector"] if config.diffusion.multispeaker else None, steps=len(noise))
    assert [speech.durations.tolist()] == io["demo.durations"].tolist()
    close(styles[0], io["demo.style"].chunk(2, 1)[0])
    close(speech.pitch, io["demo.f0"])
    close(speech.energy, io["demo.energy"])
    if "demo.wave" in io:
        near(speech.samples, io["demo.wave"])


def test_loading_is_strict(case, tmp_path):
    checkpoint, file = build(json.loads((case / "keys.json").read_text())), tmp_path / "epoch_2nd.pth"
    for name in ("config.yml", "plbert.yml"):
        shutil.copy(case / name, tmp_path)
    net = checkpoint["net"]
    for part, weights in net.items():  # the other prefix
        net[part] = {
            name[7:] if name.startswith("module.") else f"module.{name}": each for name, each in weights.items()
        }
    torch.save(checkpoint, file)
    assert_close(vocnb.load(file, DEVICE).network.state_dict(), imported(case).network.state_dict(), atol=0, rtol=0)

    name, tensor = net["predictor"].popitem()
    net["predictor"][f"{name}_renamed"] = tensor
    torch.save(checkpoint, file)
    with pytest.raises(vocnb.VocnbError, match=r"epoch_2nd.pth: .* is missing.*_renamed' is not expected"):
        vocnb.load(file, "cpu")


def test_symbols():
    table = json.loads((TESTS / "reference/styletts2-symbols.json").read_text("utf-8"))
    assert list(STYLETTS2_SYMBOLS) == table["symbols"]
    assert token_ids(table["text"].replace("4", ""), STYLETTS2_SYMBOLS) == table["ids"]
    with pytest.raises(vocnb.VocnbError, match="'4'"):
        token_ids(table["text"], STYLETTS2_SYMBOLS)


def test_export_is_the_originals_checkpoint(case, cli, tmp_path):
    theirs = build(json.loads((case / "keys.json").read_text()))["net"]
    assert cli("export", imported(case).save(tmp_path / "model"), "--original", tmp_path / "out")[0] == 0
    ours = torch.load(tmp_path / "out/model.pth")["net"]
    assert ours.keys() == theirs.keys()
    for part, weights in theirs.items():
        weights = {name.removeprefix("module."): each for name, each in weights.items() if "position_ids" not in name}
        for name in weights:  # the copy that the original loads last is the one that counts, and no pooler is used
            weights[name] = weights[name.replace("diffusion.net", "unet")] * ("pooler" not in name)
        assert_close(ours[part], weights, atol=0, rtol=0)
    stated, written = (read_settings(folder / "config.yml")["model_params"] for folder in (case, tmp_path / "out"))
    assert written["diffusion"]["dist"].pop("sigma_data") == pytest.approx(
        stated["diffusion"]["dist"].pop("sigma_data")
    )
    assert written | dict(slm=None) == stated | dict(slm=None)
    assert vocnb.load(tmp_path / "out/model.pth", "cpu").network.config == imported(case).network.config
    assert cli("export", tmp_path / "model", "--original", tmp_path / "out")[0] == 1
