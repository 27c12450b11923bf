"""Kokoro's real weights: against ONNX Runtime, against Whisper, and through `vocnb say`. They download once."""

import io
import json
import re
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import refused
from torch.testing import assert_close

import vocnb
from vocnb.core.files import cache_folder
from vocnb.data.mimicry import mimicked_durations
from vocnb.dsp.features import RECIPES
from vocnb.dsp.pitch import track_pitch, typical_pitch
from vocnb.infer import drafts
from vocnb.infer.styletts2_export import export_original
from vocnb.infer.voices import DEFAULT_VOICE, download
from vocnb.lab.metrics import transcribe, word_error_rate
from vocnb.lab.peers import OnnxKokoro

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs away."


@pytest.fixture(scope="module")
def kokoro():
    return vocnb.load("kokoro", "cpu")


@pytest.fixture
def say(kokoro, cli, monkeypatch, tmp_path):
    "The command, in an empty folder, without loading the model again."
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vocnb.infer.load.load", lambda *_: kokoro)
    return lambda *argv: cli("say", *argv)


def mel_distance(*clips):
    "Of natural-log mel magnitudes, at equal loudness."
    first, second = (vocnb.Features(24000)(each * 0.05 / each.square().mean().sqrt()) for each in clips)
    return float((first - second).abs().mean())


def test_it_is_what_onnx_runtime_computes(kokoro):
    peer = OnnxKokoro(kokoro, with_durations=True)
    for text, speed in ("Yes.", 1.0), (SENTENCE, 1.0), ("Is it $3.50, “or so”?", 1.3):
        ours = kokoro.say(text, speed=speed)
        samples, durations = peer(ours.phonemes, speed)
        assert ours.durations.tolist() == durations.flatten().tolist()
        assert mel_distance(ours.samples, torch.from_numpy(samples[0])) < 0.2


def test_whisper_hears_numbers_and_abbreviations(kokoro):
    text = "Dr. Smith paid $1,250.50 for 3 books on March 5th, 1999 — that’s 40% more."
    heard = transcribe(speech := kokoro.say(text))
    assert word_error_rate([text], [heard]) < 0.15, heard
    assert [word.text for word in speech.words][:4] == ["Dr.", "Smith", "paid", "$1,250.50"]


def test_one_word_is_whole_and_timed(kokoro):
    speech = kokoro.say("Hello")
    assert transcribe(speech).lower().strip(".!") == "hello" and 0.5 < speech.seconds < 2
    level, (word,) = speech.samples.unfold(0, 240, 240).square().mean(1).sqrt(), speech.words
    loud = (level > level.max() / 20).nonzero() / 100
    assert abs(loud[0] - word.start) < 0.08 and abs(loud[-1] - word.end) < 0.25
    assert level[-10:].max() < level.max() / 300 and speech.samples.abs().max() < 1


def test_a_sentence_is_the_same_alone_and_in_a_batch(kokoro):
    texts = ["Yes, it is.", "This one is longer."]
    alone, together = kokoro.say(texts), kokoro.say(texts, batch_size=2)
    held = kokoro.say(texts, batch_size=2, pitch=torch.cat([each.pitch for each in alone]))
    for own, batched, fixed in zip(alone, together, held, strict=True):
        assert_close((batched.durations, batched.pitch), (own.durations, own.pitch), atol=0.01, rtol=0)
        assert_close(fixed.samples, own.samples, atol=1e-4, rtol=0)


def test_a_hurried_first_sentence_is_nearly_the_whole_one(kokoro):
    whole, (first, second, _) = kokoro.say(SENTENCE), kokoro.stream(f"{SENTENCE} Yes.")
    assert first.seconds <= drafts.FIRST_FRAMES / 40
    assert mel_distance(whole.samples, torch.cat([first.samples, second.samples])) < 0.25


def test_edited_pitch_is_heard(kokoro):
    plain = kokoro.say("We are all well.")
    low, high = (
        typical_pitch(track_pitch(each, 100, 100 / each.seconds))
        for each in (plain, kokoro.say("We are all well.", pitch=plain.pitch * 1.25))
    )
    assert high / low == pytest.approx(1.25, rel=0.05)


def test_the_authors_pth_loads(kokoro, tmp_path):
    "Their file does not download here, so the ONNX weights are put back in its layout, with weight norm."
    import onnx

    from vocnb.infer.kokoro import _weights_in

    parts = {}
    for name, tensor in _weights_in(onnx.load(download("onnx/model.onnx", "")).graph).items():
        part, _, rest = name.partition(".")
        normed = tensor.ndim == 3 and rest.endswith("weight") and not re.search("_proj|noise_convs", rest)
        own = {"_g": tensor.norm(dim=(1, 2), keepdim=True), "_v": 2 * tensor} if normed else {"": tensor}
        parts.setdefault(part, {}).update({f"module.{rest}{suffix}": each for suffix, each in own.items()})
    torch.save(parts, tmp_path / "kokoro-v1_0.pth")
    del parts
    vocabulary = json.loads(download("tokenizer.json", "").read_text("utf-8"))["model"]["vocab"]
    decoder = dict(upsample_kernel_sizes=[20, 12], upsample_rates=[10, 6], gen_istft_hop_size=5, gen_istft_n_fft=20)
    decoder |= dict(
        resblock_dilation_sizes=[[1, 3, 5]] * 3, resblock_kernel_sizes=[3, 7, 11], upsample_initial_channel=512
    )
    bert = dict(hidden_size=768, num_attention_heads=12, intermediate_size=2048, max_position_embeddings=512)
    config = dict(dim_in=64, dropout=0.2, hidden_dim=512, max_conv_dim=512, max_dur=50, multispeaker=True, n_layer=3)
    config |= dict(
        n_mels=80, n_token=178, style_dim=128, text_encoder_kernel_size=5, istftnet=decoder, vocab=vocabulary
    )
    (tmp_path / "config.json").write_text(
        json.dumps(config | dict(plbert=bert | dict(num_hidden_layers=12, dropout=0.1)))
    )

    model, wanted = vocnb.load(tmp_path / "kokoro-v1_0.pth", "cpu"), kokoro.say("Yes.")
    assert model.network.config.weight_norm and model.definition == RECIPES["styletts2"]
    assert_close(model.say("Yes.", pitch=wanted.pitch).samples, wanted.samples, atol=1e-4, rtol=0)


def test_text_comes_from_an_argument_a_file_or_stdin(say, tmp_path, monkeypatch):
    saved = "\ufeffCafé\r\nopen.\r\n".encode()
    (tmp_path / "text.txt").write_bytes(saved)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(saved), "latin1"))
    for name, given in dict(a=["Café open."], b=["--file", "text.txt"], c=["-"]).items():
        assert say(*given, "--out", f"{name}.wav", "--timings", "words.json")[:2] == (0, f"{name}.wav\n")
    assert len(Counter(file.read_bytes() for file in tmp_path.glob("*.wav"))) == 1
    words = json.loads((tmp_path / "words.json").read_text())
    assert [(word["text"], word["spoken"]) for word in words] == [("Café", "Cafe"), ("open", "open")]
    for _ in range(2):  # it replaces its own output, in any format
        assert say("həlˈO", "--phonemes", "--speed", "2", "--out", "a.flac")[0] == 0


def test_voices_by_hub_name_file_and_blend(kokoro, tmp_path, monkeypatch):
    heart = np.fromfile(DEFAULT_VOICE, "<f4")
    (heart / 2).tofile(file := tmp_path / "am_adam.bin")
    monkeypatch.setattr("vocnb.infer.voices.download", lambda name, _: tmp_path / name.removeprefix("voices/"))
    assert_close(kokoro.style("am_adam"), kokoro.style(file))
    assert_close(kokoro.style("af_heart:1,am_adam:3").flatten(), torch.from_numpy(heart) * 0.625)
    assert not torch.equal(*(kokoro.say("Yes.", voice).pitch[:20] for voice in (None, "am_adam")))


def test_mistakes_are_named(say, kokoro, tmp_path):
    (tmp_path / "chapter.txt").write_text("Words.")
    (tmp_path / "notes.json").write_text("{}")
    (tmp_path / "recording.wav").write_bytes(b"not ours")
    for argv, phrase in {
        ("",): "is empty",
        ("?!...",): "only punctuation",
        ("你好",): "'你', '好', which cannot be spoken",
        ("Hi", "--voice", "af_bela"): "Try af_bella, ",
        ("Hi", "--voice", "recording.wav"): "no style encoders",
        ("Hi", "--voice", "gone.bin"): "gone.bin: cannot be opened",
        ("Hi", "--speed", "0"): "from 0.25 to 4",
        ("Hi", "--guidance", "2"): "no style diffusion",
        ("hˈI 5", "--phonemes"): "no phoneme '5'",
        ("chapter.txt",): "--file",
        ("Hi", "--timings", "notes.json"): "notes.json",
        ("Hi", "--out", "recording.wav"): "would be overwritten",
        ("Hi", "--out", "out.txt"): "no audio format",
    }.items():
        refused(say("--out", "out.wav", *argv), phrase)
    assert {file.name for file in tmp_path.iterdir()} == {"chapter.txt", "notes.json", "recording.wav"}


def test_offline(kokoro, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert (cache_folder() / "models/kokoro/config.json").exists()
    assert cli("say", "Yes.", "--out", tmp_path / "a.wav")[0] == 0
    with pytest.raises(vocnb.VocnbError, match=r"am_adam\.bin: is not cached.*give the voice's file"):
        kokoro.say("Yes.", "am_adam")
    monkeypatch.setenv("VOCNB_CACHE", str(tmp_path / "empty"))
    refused(cli("say", "Yes.", "--out", tmp_path / "b.wav"), "is not cached, and could not be downloaded", "network")


def test_timings_never_replace_another_file(say, tmp_path):
    (tmp_path / "mine.json").write_text(saved := '{"spoken": "spoke in"}')
    refused(say("Hi", "--out", "a.wav", "--lexicon", "mine.json", "--timings", "mine.json"), "mine.json")
    refused(say("Hi", "--out", "a.wav", "--voice", "~nobody-here/v.pt"), "cannot be opened")
    refused(say("Hi", "--out", "a" * 300 + ".wav"), "cannot be written")
    assert (tmp_path / "mine.json").read_text() == saved


def test_it_finds_its_tokens_in_another_voice(kokoro, speech):
    other = kokoro.say(SENTENCE, speech.parent / "voices/am_michael.bin", speed=0.85)
    mel = kokoro.definition(other.samples, len(other.pitch))
    found = mimicked_durations(kokoro.network, other.phonemes, kokoro.style("af_heart"), mel)
    errors = (found.cumsum(0) - other.durations.cumsum(0)).abs().float()
    assert errors.median() <= 1 and errors.quantile(0.9) <= 3


def test_adapting_it(speech):
    corpus = vocnb.Corpus.open(speech / "lj")
    clips = sorted(corpus.train, key=lambda clip: clip.path.stat().st_size)[:2]
    options = dict(segment_frames=40, voice_steps=3, voice_lr=0.02, sample_clips=0, ema_decay=0, device="cpu")
    learn = vocnb.learner("styletts2-finetune", replace(corpus, train=clips, valid=clips), init="kokoro", **options)
    before = learn.validate()["loss"]
    learn.fit_steps(4)
    assert learn.history[-1]["loss"] < 0.97 * before
    assert learn.vocoder().voices[0] == "own"
    assert transcribe(learn.vocoder().say("Hello there.")).lower().strip(".!") == "hello there"


def test_export_for_the_kokoro_package(kokoro, tmp_path):
    again = vocnb.load(export_original(kokoro.stored(), tmp_path, "kokoro"), "cpu")
    ours, theirs = kokoro.say("Yes, it is."), again.say("Yes, it is.", tmp_path / "voices/af_heart.pt")
    assert again.network.config.weight_norm and mel_distance(ours.samples, theirs.samples) < 0.06
    assert_close((theirs.durations, theirs.pitch), (ours.durations, ours.pitch), atol=0.01, rtol=0)
