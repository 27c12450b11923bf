"""The WaveNets and the student as a user meets them."""

import _thread
import operator
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TESTS, contents, refused
from torch.testing import assert_close
from toy_gan import Record

import vocnb
from vocnb.cli import main
from vocnb.core.simd import side_by_side
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.dsp.features import RECIPES
from vocnb.infer.load import import_checkpoint
from vocnb.infer.sampler_kernel import KernelSampler

CASES = TESTS / "reference"
TINY = "--preset", "tiny", "--steps", 4


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    "Seven clips of two speakers, one of them shorter than any receptive field."
    root = tmp_path_factory.mktemp("voices")
    for number, file in enumerate(sorted((DEMO_CORPUS / "wavs").iterdir())[:7]):
        audio = vocnb.load_audio(file)
        cut = audio.samples[6000 : 6020 if number == 3 else 7000 + 3000 * number]
        vocnb.Audio(cut, audio.rate).save(root / ("anna", "ben")[number % 2] / f"{number}.wav")
    (root / "valid.txt").write_text("6\n")
    return root


@pytest.fixture(scope="module")
def teacher(voices, tmp_path_factory, own_cache):
    out = tmp_path_factory.mktemp("teacher") / "run"
    assert main([*map(str, ("train", "wavenet", voices, *TINY, "--out", out, "--set", "output=gaussian"))]) == 0
    return out


@pytest.fixture
def clip(tmp_path):
    return example_speech(0.3).save(tmp_path / "clip.wav")


def test_speakers_replicas_and_folds(cli, teacher, clip, tmp_path):
    out, model = tmp_path / "out", vocnb.load(teacher)
    assert model.speakers == ["anna", "ben"]
    refused(cli("vocode", teacher, clip, "--out", out), "Choose one", "anna, ben")
    refused(cli("vocode", teacher, clip, "--out", out, "--speaker", "bem"), "Did you mean 'ben'?")
    refused(cli("vocode", teacher, clip, "--out", out, "--speaker", "ben", "--folds", 0), "folds cannot be 0")
    refused(cli("vocode", teacher, clip, "--out", out, "--speaker", "ben", "--steps", 6), "no option 'steps'")
    assert not out.exists()

    status, printed, _ = cli("vocode", teacher, clip, "--out", out, "--speaker", "ben", "--replicas", 2, "--folds", 2)
    assert status == 0 and printed.split() == [str(out / "clip-1.wav"), str(out / "clip-2.wav")]
    expected = model.resynthesize(clip, seed=1, speaker="ben", folds=2).samples
    assert_close(vocnb.load_audio(out / "clip-2.wav").samples, expected, atol=1e-4, rtol=0)
    assert (model.resynthesize(clip, seed=1, speaker="anna", folds=2).samples - expected).abs().max() > 1e-3


def test_one_speaker_filter(cli, voices, clip, tmp_path):
    run = tmp_path / "run"
    refused(cli("train", "wavenet", voices, *TINY, "--out", run, "--set", "speaker=carl"), "Unknown speaker 'carl'")
    assert not run.exists()
    learn = vocnb.learner("wavenet", voices, "tiny", run, speaker_id="ben")
    assert sorted(each.clip.name for each in learn.dls.train.dataset) == ["ben/1.wav", "ben/3.wav", "ben/5.wav"]
    learn.fit_steps(2)
    refused(cli("vocode", run, clip, "--out", tmp_path / "out", "--speaker", "ben"), "trained without speakers")


@pytest.mark.parametrize("system", ["wavenet", "ae-wavenet", "student"])
def test_short_clips_two_ranks_and_resuming(voices, teacher, tmp_path, system):
    # Six clips in batches of five: the second batch leaves rank 1 nothing but padding.
    options = dict(batch_size=5, segment_frames=30, algorithm="sgd", lr=1e-4, max_grad_norm=None, sample_clips=0)
    options |= dict(teacher=teacher) if system == "student" else {}

    def trained(steps, **more):
        learn = vocnb.learner(system, voices, "tiny", cbs=[Record()], **options, **more)
        learn.fit_steps(steps)
        return learn

    alone, shared = trained(4), trained(4, devices=2)
    assert len(alone.record.gradients) == 4
    for ours, theirs in zip(shared.record.gradients, alone.record.gradients, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
    trained(1, out=tmp_path)
    options.pop("teacher", None)  # the run has its own copy
    assert_close(trained(4, out=tmp_path).state_dict()["callbacks"], alone.state_dict()["callbacks"], atol=0, rtol=0)

    few = vocnb.Audio(example_speech().samples[9000:9020], alone.settings.features.rate)
    made = vocnb.load(tmp_path).resynthesize(few, speaker="anna").samples
    assert len(made) == 20 and made.any()


def test_student_run(cli, voices, teacher, clip, tmp_path):
    run, command = tmp_path / "run", ("train", "student", voices, "--preset", "tiny", "--out", tmp_path / "run")
    refused(cli(*command), "needs a teacher")
    refused(cli(*command, "--teacher", CASES / "wavenet-legacy/checkpoint.pth"), "has a mol output", "output=gaussian")
    refused(
        cli("train", "student", DEMO_CORPUS, "--out", run, "--teacher", teacher), "speakers that the model does not"
    )
    assert not run.exists()

    assert cli(*command, "--teacher", teacher, "--steps", 3)[0] == 0
    names = {"0-recording.wav", "0-teacher.wav", "0-step-00000003.wav", "0-step-00000003.png"}
    assert {path.name for path in (run / "samples").iterdir()} == names
    other = vocnb.load(teacher)
    other.network.trunk.output.bias.data += 0.1
    before = contents(run)
    refused(cli(*command, "--teacher", other.save(tmp_path / "other")), "leave out --teacher")
    assert contents(run) == before

    shutil.rmtree(run / "teacher")  # the model works alone
    assert cli("vocode", run, clip, "--out", tmp_path / "out", "--speaker", "anna")[0] == 0
    assert vocnb.load_audio(tmp_path / "out/clip.wav").seconds == 0.3


def test_a_student_goes_on_only_with_a_teacher_that_fits(voices, teacher, tmp_path):
    student = vocnb.learner("student", voices, "tiny", teacher=teacher).vocoder().save(tmp_path / "student")
    other = vocnb.learner("wavenet", voices, "tiny", preemphasis=0.5, n_mels=40).vocoder()
    options = dict(init=student, teacher=other.save(tmp_path / "other"), share_upsampler=False)
    with pytest.raises(vocnb.VocnbError, match=r"preemphasis is 0\.85, not 0\.5"):
        vocnb.learner("student", voices, **options)
    learn = vocnb.learner("student", voices, partial=True, **options)
    assert_close(learn.model.student.conditioner.state_dict(), other.network.conditioner.state_dict())


@pytest.fixture(scope="module")
def mol_model(tmp_path_factory):
    checkpoint = CASES / "wavenet-mol/checkpoint.pth"
    return import_checkpoint(checkpoint, tmp_path_factory.mktemp("mol") / "model", changes={"standardise": False})


def test_a_finished_checkpoint_is_not_called_trained(cli, voices, mol_model, tmp_path):
    command = "train", "wavenet", voices, "--init", mol_model, "--out", tmp_path / "run"
    status, printed, errors = cli(*command, "--preset", "tiny")
    assert (status, printed) == (1, "") and "at step 1234, and the preset ends at 20" in errors


def test_partial_init_says_what_it_took(teacher, mol_model, caplog, tmp_path):
    with pytest.raises(vocnb.VocnbError, match="do not fit"):
        vocnb.learner("wavenet", DEMO_CORPUS, init=teacher, output="mol", speaker_channels=0)
    learn = vocnb.learner("wavenet", DEMO_CORPUS, init=teacher, partial=True, output="mol")
    ours, theirs = learn.model.wavenet, vocnb.load(teacher).network
    assert_close(ours.trunk.stack[3].dilated.state_dict(), theirs.trunk.stack[3].dilated.state_dict())
    assert_close(ours.conditioner.mean, theirs.conditioner.mean)
    assert "restored conditioner, trunk.input, trunk.stack, trunk.hidden.\nLeft as new: trunk.output." in caplog.text

    # Directions mean nothing without their gains, and the same command resumes.
    options = dict(init=mol_model, partial=True, weight_norm=False, speaker_channels=8)
    options |= dict(out=tmp_path, sample_clips=0, valid_batches=0, batch_size=1, segment_frames=4)
    vocnb.learner("wavenet", DEMO_CORPUS, **options).fit_steps(1)
    assert "restored conditioner.\nLeft as new: trunk." in caplog.text
    assert vocnb.learner("wavenet", DEMO_CORPUS, **options).step == 1


def test_conditioning_that_does_not_fit_the_hop(cli, voices, tmp_path):
    corpus, run = shutil.copytree(voices, tmp_path / "corpus"), tmp_path / "run"
    refused(cli("train", "wavenet", corpus, *TINY, "--out", run, "--set", "hop_size=200"), "256", "hop_length is 200")

    def encode(hop):
        for file in corpus.glob("*/*.wav"):
            frames = max(1, len(vocnb.load_audio(file, 16000).samples) // hop)
            np.save(file.with_suffix(".npy"), np.random.default_rng(0).normal(size=(frames, 7)))

    command = "train", "ae-wavenet", corpus, *TINY, "--out", run, "--set", "encoder_size=7"
    encode(hop=320)
    status, _, errors = cli(*command)
    assert (
        status == 1
        and "2.npy: has 15 frames for 5080 samples" in errors
        and "hop_length is 160" in errors
        and not run.exists()
    )
    encode(hop=160)
    assert cli(*command)[0] == 0

    np.save(code := tmp_path / "code.npy", np.ones((7, 11)))
    assert cli("vocode", run, code, "--out", tmp_path / "out", "--speaker", "ben")[0] == 0
    assert len(vocnb.load_audio(tmp_path / "out/code.wav").samples) == 11 * 160
    refused(cli("vocode", run, corpus / "ben/1.wav", "--out", tmp_path / "out", "--speaker", "ben"), "1.wav", "encoder")


@pytest.mark.parametrize("preset", ["tiny", CASES / "wavenet-legacy/config-full.json"], ids=["ours", "theirs"])
def test_r9y9_dump(cli, clip, tmp_path, preset):
    (dump := tmp_path / "dump").mkdir()
    lines = []
    for number in range(4):
        samples, mel = RECIPES["wavenet-legacy"].analyse(example_speech(0.5 + number / 5))
        np.save(dump / f"audio-{number}.npy", F.pad(samples, (0, mel.shape[1] * 256 - len(samples))))
        np.save(dump / f"mel-{number}.npy", mel.T)
        lines.append(f"audio-{number}.npy|mel-{number}.npy|{mel.shape[1] * 256}|Some text.|{number % 2}\r\n")
    (dump / "train.txt").write_text("\ufeff" + "".join(lines), "utf-8", newline="")
    assert cli("check", dump)[0] == 0

    smaller = "layers=4", "residual_channels=16", "gate_channels=16", "skip_out_channels=16", "gin_channels=4"
    brief = "--steps", 2, "--set", *smaller, "stacks=1", "valid_batches=1", "sample_clips=0"
    assert cli("train", "wavenet", dump, "--preset", preset, *brief, "--out", tmp_path / "run")[0] == 0
    model = vocnb.load(tmp_path / "run")
    assert model.definition == RECIPES["wavenet-legacy"] and model.resynthesize(clip, speaker=1).seconds == 0.3
    refused(cli("vocode", tmp_path / "run", dump / "mel-0.npy", "--out", tmp_path / "out", "--speaker", 1), "Transpose")
    status, _, errors = cli("train", "fregrad", dump, *TINY, "--out", tmp_path / "fregrad")
    assert status == 1 and "Give the audio files" in errors


def test_babbling_trains_on_trimmed_clips(tmp_path):
    speech = example_speech(1).samples[5120:10240]
    vocnb.Audio(F.pad(speech, (25600, 25600)), 22050).save(tmp_path / "padded.wav")
    learn = vocnb.learner("wavenet", tmp_path, "tiny", cin_channels=-1, batch_size=1, segment_frames=99)
    assert_close(learn.dls.one_batch().audio[0], speech, atol=1e-4, rtol=0)
    learn.fit_steps(2)
    assert learn.vocoder().babble(0.1).samples.any()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_float32(voices, teacher, precision):
    for system, options in [("wavenet", dict(output="mol")), ("ae-wavenet", {}), ("student", dict(teacher=teacher))]:
        losses = []
        for each in ("fp32", precision):
            learn = vocnb.learner(system, voices, "tiny", precision=each, segment_frames=2, sample_clips=0, **options)
            learn.fit_steps(1)
            losses.append(learn.history[0]["loss"])
        assert losses[1] == pytest.approx(losses[0], rel=0.02) and losses[1] != losses[0]


def test_ctrl_c_stops_sampling(cli, teacher, tmp_path, monkeypatch):
    run, calls = KernelSampler.run, []

    def interrupted(*args):
        calls.append(threading.Timer(0.001, os.kill, (os.getpid(), signal.SIGINT)))
        if len(calls) == 3:
            calls[-1].start()
        return run(*args)

    monkeypatch.setattr(KernelSampler, "run", interrupted)
    long = vocnb.Audio(example_speech(1).samples.repeat(60), 22050).save(tmp_path / "long.wav")
    assert cli("vocode", teacher, long, "--out", tmp_path / "out", "--speaker", "ben", "--folds", 2)[0] == 130
    assert len(calls) < 100 and not (tmp_path / "out").exists()


def test_ctrl_c_is_heard_as_a_kernels_threads_start(monkeypatch):
    def openmp(start, *_):  # no Python runs between the two calls
        list(map(operator.call, [_thread.interrupt_main, start]))

    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        side_by_side(abs, range(5), openmp)
