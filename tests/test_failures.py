"""Full disks, exhausted memory, changed corpora and other people's files."""

import json
import random
import shutil
import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from conftest import TESTS, contents, refused
from fastai.callback.core import Callback
from torch.testing import assert_close

import vocnb
from vocnb.core.files import read_checkpoint
from vocnb.data.cache import cache_corpus
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.train.run import Run


@contextmanager
def room_for(size):
    "As a full disk does, fail any write that takes a file past `size` bytes."
    resource = pytest.importorskip("resource")
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    kept = [contents(run / name) for name in ("checkpoints", "model")]
    learn = vocnb.learner("fregrad", DEMO_CORPUS, out=run, save_every=1)
    with pytest.raises(vocnb.VocnbError, match=r"step-00000021.pt: cannot be written"), room_for(50_000):
        learn.fit_steps(30)
    assert [contents(run / name) for name in ("checkpoints", "model")] == kept
    learn.fit_steps(22)
    assert max(Run(run).checkpoints()) == 22


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_a_full_disk_leaves_the_last_output_whole(tmp_path, suffix):
    speech = example_speech()
    size = len(kept := speech.save(tmp_path / f"a.{suffix}").read_bytes())
    for room in (20, size // 2, size - 9):
        with pytest.raises(vocnb.VocnbError, match="cannot be written"), room_for(room):
            speech.save(tmp_path / f"a.{suffix}")
        assert list(contents(tmp_path).values()) == [kept]


class Spoil(Callback):
    def __init__(self, spoil):
        self.spoil = spoil

    def after_pred(self):
        if self.training and self.step >= 2:
            self.update.losses["bad"] = self.spoil()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: torch.tensor(torch.nan), "Stopped at step 7: the denoiser update's loss bad is not finite"),
        (lambda: torch.empty(2**60), r"Out of memory. Raise accumulate \(1\).*batch_size \(4\) or segment_frames"),
    ],
)
def test_a_run_that_cannot_go_on_says_why_and_keeps_its_last_good_step(tmp_path, spoil, message):
    with pytest.raises(vocnb.VocnbError, match=message):
        vocnb.learner("fregrad", DEMO_CORPUS, "tiny", tmp_path, save_every=1, cbs=[Spoil(spoil)]).fit_steps(20)
    assert list(Run(tmp_path).checkpoints()) == [1, 2]
    assert vocnb.load(tmp_path).resynthesize(example_speech(0.1), steps=2).samples.abs().max() > 0


def test_a_dry_run_saves_nothing(cli, tmp_path, tiny_run):
    before, learn = contents(tiny_run), vocnb.learner("fregrad", DEMO_CORPUS, out=tiny_run, dry_run=True)
    assert learn.dry_run() > 0 and learn.settings.model.residual_layers == 3 and contents(tiny_run) == before
    status, printed, _ = cli("train", "gan", DEMO_CORPUS, "--preset", "tiny", "--out", tmp_path / "run", "--dry-run")
    assert status == 0 and " GB. Nothing was saved" in printed and not list(tmp_path.iterdir())


def test_the_cache_follows_the_files_and_the_features(tmp_path):
    def cached(features):
        return cache_corpus(vocnb.Corpus.open(tmp_path), features)[0][0].read()[1]

    speech = example_speech(0.5)
    file = speech.save(tmp_path / "a.wav")
    for gain, features in (1, vocnb.Features()), (0.5, vocnb.Features()), (0.5, vocnb.Features(fmax_hz=7600)):
        other = vocnb.Audio(gain * speech.samples, speech.rate).save(tmp_path / ".other.wav")
        shutil.copystat(file, other)
        shutil.copy2(other, file)  # the same name, size, inode and time
        assert_close(cached(features), features.analyse(vocnb.load_audio(file))[1])


def damaged(data, chance):
    for length in (0, 7, len(data) // 3, len(data) - 5):
        yield data[:length]
    for _ in range(6):
        changed = bytearray(data)
        changed[chance.randrange(min(200, len(data)))] = chance.randrange(256)
        yield changed
    yield b"version https://git-lfs.github.com/spec/v1\n"
    yield b"<!doctype html><title>Sign in</title>"


@pytest.mark.parametrize(
    "name", ["model/model.safetensors", "model/config.json", "run.json", "checkpoint", "mel.npy", "weights.pt"]
)
def test_a_damaged_file_works_or_is_refused_by_name(cli, tiny_run, tmp_path, name):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    np.save(mel := run / "mel.npy", vocnb.load(run).features(example_speech(0.1)))
    shutil.copy(TESTS / "reference/fregrad/weights.pt", run)
    file = Run(run).checkpoints()[20] if name == "checkpoint" else run / name
    command = ["vocode", run, mel, "--steps", 2, "--out"]
    if name in ("run.json", "checkpoint"):
        command = ["train", "fregrad", DEMO_CORPUS, "--steps", 0, "--set", "sample_clips=0", "--out", run]
    elif name == "weights.pt":
        command = ["import", file, "--set", "energy_min=0.03", "--out"]
    for number, data in enumerate(damaged(file.read_bytes(), random.Random(0))):
        file.write_bytes(data)
        status, _, errors = cli(*command, *[tmp_path / str(number)] * (command[-1] == "--out"))
        assert str(run) in errors and len(errors.splitlines()) <= 2 if status else 4 <= number < 10, errors


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(format=2), "has format 2, and this vocnb reads up to 1. Upgrade"),
        (dict(format="2.0"), "has format 2.0"),
        (dict(system="melgan"), "Unknown system 'melgan'"),
        (dict(system=["gan"]), "'system' is damaged"),
        (dict(architecture=dict(residual_channels=10**8)), "Out of memory"),
        (dict(features=dict(rate="fast")), "'rate' cannot be 'fast'"),
    ],
)
def test_a_foreign_model_folder(cli, tiny_run, tmp_path, change, cause):
    config = shutil.copytree(tiny_run / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    refused(cli("vocode", config.parent, DEMO_CORPUS, "--out", tmp_path / "out"), config.parent, cause)


def test_a_foreign_checkpoint_in_a_run(cli, tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (file,) = Run(run).checkpoints().values()
    other = read_checkpoint(next((TESTS / "format-1-gans/vec2wav/checkpoints").iterdir()))
    for state in ([1, 2], {"model": {}}, other, read_checkpoint(file) | dict(optimizers={})):
        torch.save(state, file)
        refused(cli("train", "fregrad", DEMO_CORPUS, "--out", run), file)
    for state in ([1, 2], {"model": {}}, other):
        torch.save(state, file)
        refused(cli("vocode", file, DEMO_CORPUS, "--out", tmp_path / "out"), file)


def test_a_models_extractor_brings_no_code(cli, tmp_path, monkeypatch):
    (extractor := tmp_path / "extractor").mkdir()
    (extractor / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (extractor / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    options = "--preset", "tiny", "--set", f"extractor={extractor}"
    refused(cli("train", "vec2wav", DEMO_CORPUS, "--out", tmp_path / "run", *options), "cannot be loaded")
    assert not (tmp_path / "ran").exists()
