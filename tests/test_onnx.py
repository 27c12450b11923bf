"""Exported graphs, run by ONNX Runtime, against what the models' own calls give."""

import json

import onnxruntime
import pytest
import torch
from conftest import TESTS, close, refused

import vocnb
from vocnb.core.seeds import generator, noise_at
from vocnb.dsp.examples import example_speech
from vocnb.infer.onnx_export import export_onnx
from vocnb.text.alphabets import token_ids


def runner(file):
    session = onnxruntime.InferenceSession(file)

    def run(**inputs):
        made = session.run(None, {name: each.contiguous().numpy() for name, each in inputs.items()})
        return [torch.from_numpy(each)[0] for each in made]

    return run


def mels(model):
    mel = model.features(example_speech())
    return [mel[:, 40 : 40 + frames] for frames in (1, 2, 97)]


def test_bigvgan_through_the_command(cli, tmp_path):
    source, file = TESTS / "format-1-gans/bigvgan", tmp_path / "a.onnx"
    assert cli("export", source, "--onnx", file) == (0, f"{file}\n", "")
    model, run = vocnb.load(source), runner(file)
    for mel in mels(model):
        close(run(mel=mel[None])[0], model.vocode(mel).samples)
    facts = json.loads(onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["vocnb"])
    assert vocnb.Features(**facts["features"]) == model.definition


def test_fregrad(tmp_path):
    model = vocnb.load(TESTS / "format-1")
    run = runner(export_onnx(model, tmp_path / "a.onnx", steps=6))
    for mel in mels(model):
        noise = torch.stack([model.noise(3)(draw, torch.arange(mel.shape[1])).flatten() for draw in range(6)])
        close(run(mel=mel[None], noise=noise)[0], model.vocode(mel, seed=3, steps=6).samples)


def test_student(tmp_path):
    model = vocnb.load(TESTS / "format-1-wavenets/student")
    run, voice = runner(export_onnx(model, tmp_path / "a.onnx")), dict(speaker=1) if model.speakers else {}
    for mel in mels(model):
        noise = noise_at(torch.arange(mel.shape[1]), model.definition.hop_length, 0, "wavenet", block=8).view(1, -1)
        (audio,) = run(mel=mel[None], noise=noise, **{name: torch.tensor([n]) for name, n in voice.items()})
        close(audio, model.vocode(mel, **voice).samples)


def test_vec2wav(tmp_path):
    model = vocnb.load(TESTS / "format-1-gans/vec2wav")
    run, prompt = runner(export_onnx(model, tmp_path / "a.onnx")), model.prompt(example_speech())
    for frames in (1, 2, 61):
        tokens, noise = (
            model.tokens(example_speech())[20 : 20 + frames],
            model.network.backend.breath(torch.arange(frames)),
        )
        close(run(tokens=tokens, prompt=prompt, noise=noise)[0], model.vocode(tokens, prompt).samples, atol=1e-3)


def test_styletts2(tmp_path):
    model = vocnb.load(TESTS / "format-1-styletts2-run")
    run, config = runner(export_onnx(model, tmp_path / "a.onnx", steps=2)), model.network.config
    for text, speed in ("Hi.", 1.0), ("A longer sentence, said quickly.", 2.0):
        speech = model.say(text, speed=speed, steps=2)
        audio, durations, pitch = run(
            tokens=torch.tensor([[0, *token_ids(speech.phonemes, config.symbols), *[0] * config.habits.closing_pad]]),
            speed=torch.tensor([speed]),
            style_noise=torch.randn(2, 2 * config.style_dim, generator=generator(0, "style", 0)),
            noise=torch.randn(1, len(speech.pitch) * model.definition.hop_length, generator=generator(0, "source", 0)),
        )
        assert durations.equal(speech.durations)
        close(pitch, speech.pitch, atol=1e-3)
        assert (audio - speech.samples).norm() < 0.05 * speech.samples.norm()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("format-1-wavenets/ae-wavenet", [], "one sample at a time"),
        ("format-1-gans/istft", ["--steps", 3], "takes no steps"),
    ],
)
def test_what_has_no_graph_is_refused(cli, tmp_path, source, options, cause):
    refused(cli("export", TESTS / source, "--onnx", tmp_path / "a.onnx", *options), cause)
    assert not list(tmp_path.iterdir())
