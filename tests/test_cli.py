"""The commands as a user meets them, with good input and bad."""

import shutil

import numpy as np
import pytest
import soundfile
import torch
from conftest import TESTS, contents, refused
from torch.testing import assert_close

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.train.run import Run


def test_train_stops_at_the_exact_step_and_goes_on(cli, tmp_path):
    for steps in (5, 5, 7):
        status, out, _ = cli("train", "fregrad", DEMO_CORPUS, "--preset", "tiny", "--out", tmp_path, "--steps", steps)
        assert status == 0 and out == f"{tmp_path}: trained to step {steps}\n"
    assert list(Run(tmp_path).checkpoints()) == [5, 7]
    assert {"model", "checkpoints", "metrics.jsonl", "tensorboard", "samples"} <= {
        path.name for path in tmp_path.iterdir()
    }


def test_vocode_audio_and_mels(cli, tiny_run, tmp_path):
    model, speech = vocnb.load(tiny_run), example_speech(0.5)
    clip = speech.save(tmp_path / "in/clip.wav")
    np.save(tmp_path / "in/mel.npy", model.features(clip))
    soundfile.write(tmp_path / "in/wide.flac", speech.resample(48000).samples[:, None].repeat(1, 2), 48000)
    status, out, _ = cli("vocode", tiny_run, tmp_path / "in", "--out", tmp_path / "out", "--seed", 4, "--steps", 6)
    assert status == 0 and len(out.splitlines()) == 3

    made = {path.stem: vocnb.load_audio(path) for path in (tmp_path / "out").iterdir()}
    expected = model.resynthesize(clip, seed=4, steps=6).samples
    assert_close(made["clip"].samples, expected, atol=1e-4, rtol=0)
    assert_close(made["mel"].samples[: len(expected)], expected, atol=1e-4, rtol=0)
    assert (made["wide"].rate, made["wide"].seconds) == (22050, 0.5)
    assert not torch.allclose(model.resynthesize(clip, seed=5, steps=6).samples, expected, atol=1e-2)


def test_one_bad_file_does_not_cost_the_others(cli, tiny_run, tmp_path):
    for name in "ac":
        example_speech(0.2).save(tmp_path / f"in/{name}.wav")
    (tmp_path / "in/b.wav").write_text("not audio")
    refused(cli("vocode", tiny_run, tmp_path / "in", "--out", tmp_path / "out"), "b.wav: is not audio", "Export it")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.wav", "c.wav"]
    refused(cli("vocode", tiny_run, tmp_path / "in", "--out", tmp_path / "in"), "would be overwritten")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda mel: np.concatenate([mel, mel[:20]]), "has 100 mel bands, but this model was trained on 80"),
        (lambda mel: mel.T, "Transpose it"),
        (lambda mel: mel[0], "not (80, frames)"),
        (lambda mel: mel * 8.686, "stop at -11.5"),
        (lambda mel: mel / 2.303, "base-10"),
        (lambda mel: np.exp(mel), "like a linear mel"),
        (lambda mel: (mel - mel.mean()) / mel.std(), "louder than full scale"),
        (lambda mel: mel.astype(int), "not an array of floats"),
    ],
)
def test_foreign_mels(cli, tiny_run, tmp_path, change, cause):
    np.save(tmp_path / "x.npy", change(vocnb.load(tiny_run).features(example_speech()).numpy()))
    refused(cli("vocode", tiny_run, tmp_path / "x.npy", "--out", tmp_path / "out"), "x.npy", cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--set", "learning_rat=1e-3"], "Did you mean 'learning_rate'?"),
        (["--set", "batch_size=many"], "Give a whole number"),
        (["--set", "hop_length=512"], "make 256 samples a frame, and hop_length is 512"),
        (["--preset", "smol"], "Did you mean 'small'?"),
        (["--precision", "fp8"], "Unknown precision"),
        (["--devices", 5], "batch_size 4 cannot be split 5 ways"),
        (["--init", "nowhere"], "nowhere: cannot be opened"),
        (["--minutes", -1], "positive"),
    ],
)
def test_bad_options_write_nothing(cli, tmp_path, options, phrase):
    refused(cli("train", "fregrad", DEMO_CORPUS, "--out", tmp_path / "run", *options), phrase)
    assert not (tmp_path / "run").exists()


def test_bad_corpora_write_nothing(cli, tmp_path):
    (corpus := tmp_path / "corpus").mkdir()
    command = "train", "fregrad", corpus, "--preset", "tiny", "--out", tmp_path / "run"
    refused(cli(*command), corpus, "has no audio")
    example_speech(0.05).save(corpus / "short.wav")
    (corpus / "broken.flac").write_bytes(b"fLaC")
    refused(cli(*command), corpus / "broken.flac", "remove it")
    assert cli("check", corpus)[0] == 1 and not (tmp_path / "run").exists()

    (corpus / "broken.flac").unlink()
    assert cli(*command)[0] == 0  # one clip, shorter than the crop


def test_another_configuration_leaves_the_run_alone(cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    example_speech().save(tmp_path / "other/a.wav")
    before, command = contents(run), ("train", "fregrad", "--out", run, "--steps", 30)
    refused(cli(*command, DEMO_CORPUS, "--preset", "small"), run, "belongs to another configuration", "another folder")
    refused(cli(*command, DEMO_CORPUS, "--seed", 1), "seed is 0, not 1")
    refused(cli(*command, DEMO_CORPUS, "--init", tiny_run), "started from scratch")
    refused(cli(*command, tmp_path / "other"), "other clips")
    refused(cli("import", TESTS / "reference/fregrad/weights.pt", "--out", run), "belongs to a training run")
    assert contents(run) == before


def test_a_damaged_checkpoint_is_named(cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (checkpoint,) = Run(run).checkpoints().values()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    refused(cli("train", "fregrad", DEMO_CORPUS, "--out", run), checkpoint, "cut short")
    refused(cli("vocode", checkpoint, DEMO_CORPUS, "--out", tmp_path / "out"), checkpoint, "cut short")


def test_import_is_strict(cli, tmp_path):
    checkpoint = torch.load(TESTS / "reference/fregrad/weights.pt")
    command = "import", tmp_path / "weights.pt", "--out", tmp_path / "model"
    torch.save(checkpoint, command[1])
    refused(cli(*command), "stats_priorgrad")
    torch.save(checkpoint | {"model": dict(list(checkpoint["model"].items())[1:])}, command[1])
    refused(cli(*command, "--set", "energy_min=0.03"), "'input.weight' is missing")
    torch.save(checkpoint, command[1])
    assert cli(*command, "--set", "energy_min=0.03")[0] == 0
    assert vocnb.load(tmp_path / "model").network.config.filter_prior


def test_a_run_resumes_after_its_init_has_moved(cli, tiny_run, tmp_path):
    init = shutil.copytree(tiny_run / "model", tmp_path / "init")
    command = "train", "fregrad", DEMO_CORPUS, "--preset", "small", "--init", init, "--out", tmp_path / "run", "--steps"
    assert cli(*command, 0)[0] == 0
    shutil.rmtree(init)
    resumed = vocnb.learner("fregrad", DEMO_CORPUS, "small", tmp_path / "run", init=init, device="cpu")
    assert_close(resumed.model.denoiser.state_dict(), vocnb.load(tiny_run, "cpu").network.state_dict())
    assert cli(*command, 1)[0] == 0


def test_a_tilde_is_the_home_folder(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    vocnb.load(tiny_run).save("~/model")
    example_speech(0.1).save("~/clip.wav")
    with torch.autocast("cpu"):  # which the model must ignore
        assert vocnb.load("~/model").resynthesize("~/clip.wav", steps=2).seconds == 0.1
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
