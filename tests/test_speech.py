"""On real recordings."""

from dataclasses import replace

import librosa
import numpy as np
import pytest
import torch

import vocnb
from vocnb.dsp.intelligibility import stoi
from vocnb.infer import schedules


@pytest.mark.parametrize(
    ("name", "layout", "split", "speakers", "minutes"),
    [("lj", "LJSpeech", (169, 12), 1, 21.1), ("multi", "LibriSpeech", (375, 55), 24, 48.9)],
)
def test_corpora_match_their_descriptions(speech, name, layout, split, speakers, minutes):
    report = vocnb.check(speech / name)
    corpus = report.corpus
    assert (corpus.layout, (len(corpus.train), len(corpus.valid)), len(corpus.speakers)) == (layout, split, speakers)
    assert report.hours * 60 == pytest.approx(minutes, abs=0.05)
    assert all(clip.text for clip in corpus.clips) and not report.errors


@pytest.mark.long
def test_training_makes_held_out_speech_more_intelligible(speech):
    learn = vocnb.learner("fregrad", speech / "lj", "small", sample_clips=0, valid_batches=0)
    recordings = [vocnb.load_audio(clip.clip.path) for clip in learn.dls.valid.dataset[:3]]

    def score():
        return sum(map(stoi, recordings, learn.vocoder().resynthesize(recordings, steps=12), strict=True)) / 3

    untrained = score()
    learn.fit_steps(350)
    assert score() > untrained + 0.1


def test_the_schedule_is_searched_on_clips_set_aside_and_kept(speech, tmp_path, monkeypatch):
    def trials(model, clips):
        heard.extend(clips)
        yield from [((0.01, 0.5), 1.1), ((0.01, 0.1, 0.5), 0.9), ((0.01, 0.1, 0.2, 0.5), 0.0)]

    def run(**options):
        return vocnb.learner("fregrad", speech / "lj", "tiny", sample_clips=0, valid_batches=0, **options)

    heard, learn = [], run(out=tmp_path, save_every=1)
    monkeypatch.setattr(schedules, "trials", trials)
    learn.polish.worth_seconds = 0
    learn.fit_steps(2)
    aside, used = learn.polish.clips, learn.dls.train.dataset + learn.dls.valid.dataset
    assert len(heard) == len(aside) == 4 and len({clip.digest for clip in aside + used}) == len(aside + used) == 181
    run(out=tmp_path).fit_steps(3)  # too short to search again
    assert vocnb.load(tmp_path).network.config.sampling_schedule() == (0.01, 0.1, 0.5)
    assert len(run(init=tmp_path).vocoder().network.config.sampling_schedule()) == 50


def test_the_packaged_vocoder_beats_griffin_lim(speech):
    corpus, model = vocnb.Corpus.open(speech / "lj"), vocnb.load("ljspeech")
    means = vocnb.evaluate(corpus, dict(ours=model.resynthesize), griffin_lim=True, metrics=["pesq"]).means
    assert means["ours"]["pesq"] > means["griffin-lim"]["pesq"] + 0.3


@pytest.mark.long
def test_a_teacher_learns_and_its_student_follows(speech, tmp_path):
    learn = vocnb.learner("wavenet", speech / "lj", "small", sample_clips=0)
    recording = vocnb.load_audio(learn.dls.valid.dataset[0].clip.path)
    untrained = learn.vocoder().log_likelihood(recording).mean()
    learn.fit_steps(120)
    assert learn.vocoder().log_likelihood(recording).mean() > untrained + 0.5

    teacher = learn.vocoder().save(tmp_path)
    distil = vocnb.learner("student", speech / "lj", "small", teacher=teacher, sample_clips=1, sample_seconds=1)
    before = distil.validate()
    distil.fit_steps(60)
    assert all(distil.history[-1][name] < before[name] for name in ("student/kl", "student/power", "mel_error"))
    assert distil.history[-1]["teacher_mel_error"] == before["teacher_mel_error"] > 0

    made = distil.vocoder().resynthesize(recording)
    real, ours = (10 * each.samples.unfold(0, 512, 512).square().mean(1).log10() for each in (recording, made))
    pauses = real < real.quantile(0.1)
    assert ours[pauses].mean() < real[pauses].mean() + 8 and ours[pauses].mean() < ours[~pauses].mean() - 20


def test_the_speaker_changes_the_output(speech):
    learn = vocnb.learner("wavenet", speech / "multi", "tiny", sample_clips=0)
    learn.fit_steps(20)
    model = learn.vocoder()
    assert len(model.speakers) == 20 and len(learn.dls.valid.dataset) == 20
    mel = model.features(learn.dls.valid.dataset[0].clip.path)[:, :40]
    first, second, again = (each.samples for each in model.vocode([mel] * 3, speaker=["1089", "121", 1089]))
    assert torch.equal(first, again) and (first - second).norm() > 0.01 * first.norm()


def test_a_gan_learns_and_streams_what_it_vocodes(speech):
    learn = vocnb.learner("gan", speech / "lj", "small", sample_clips=0, valid_batches=0, precision="fp32")
    recordings = [vocnb.load_audio(clip.clip.path) for clip in learn.dls.valid.dataset[:3]]

    def score():
        return sum(map(stoi, recordings, learn.vocoder().resynthesize(recordings), strict=True)) / 3

    untrained = score()
    learn.fit_steps(150)
    assert score() > max(0.95, untrained)
    mel = (model := learn.vocoder()).features(recordings[0])
    streamed = torch.cat([chunk.samples for chunk in model.stream(mel, chunk_frames=30)])
    assert (streamed - model.vocode(mel).samples).abs().max() < 1e-4


@pytest.mark.long
def test_conversion_with_a_real_extractor_follows_the_prompt(speech):
    corpus = vocnb.Corpus.open(speech / "multi")
    short = sorted(corpus.train, key=lambda clip: clip.path.stat().st_size)[:16]
    options = dict(extractor="facebook/wav2vec2-base-960h", token_entries=32, sample_clips=0, valid_batches=0)
    learn = vocnb.learner(
        "vec2wav", replace(corpus, train=short[1:], valid=short[:1]), "small", batch_size=4, **options
    )
    learn.fit_steps(150)

    def pitch(audio):
        found = librosa.pyin(
            audio.samples.numpy(), fmin=60, fmax=400, sr=audio.rate, frame_length=1024, resolution=0.25
        )[0]
        return np.nanmedian(found)

    clips = (next(clip for clip in corpus.valid if clip.speaker == name) for name in ("1089", "3570"))
    man, woman = (vocnb.Audio(vocnb.load_audio(clip.path).samples[:64000], 16000) for clip in clips)
    assert pitch(woman) > 1.3 * pitch(man)
    for source, target in (man, woman), (woman, man):
        made = pitch(learn.vocoder().convert(source, like=target))
        assert abs(np.log(made / pitch(target))) < abs(np.log(made / pitch(source))) / 3
