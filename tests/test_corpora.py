"""Corpora as people lay them out: nothing held out is trained on, and no column is misread."""

import json
import shutil

import pytest
import torch
from conftest import TESTS, refused

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS

SOURCES = sorted((DEMO_CORPUS / "wavs").iterdir())
VOCODER = TESTS / "format-1-gans/istft"
QUICK_SETTINGS = dict(device="cpu", sample_clips=0, valid_batches=1)


def write_clips(directory, indices, suffix="wav", rate=None):
    "Save the first second of the demo clips at `indices`, as `clip-<index>`."
    for index in indices:
        audio = vocnb.load_audio(SOURCES[index], rate)
        vocnb.Audio(audio.samples[: audio.rate], audio.rate).save(directory / f"clip-{index}.{suffix}")
    return directory


def get_indices(clips):
    return {int(clip.path.stem.rpartition("-")[2]) for clip in clips}


def get_split(learn):
    "The indices of the clips that `learn` trains on, and of those that it validates on."
    return tuple(get_indices(cached.clip for cached in loader.dataset) for loader in (learn.dls.train, learn.dls.valid))


def create_learner(corpus, out=None, **options):
    return vocnb.learner("fregrad", corpus, "tiny", out, **QUICK_SETTINGS | options)


def test_split_directories_are_followed_and_reported(tmp_path, caplog):
    for name, indices in dict(train=range(4), valid=[4], test=[5, 6]).items():
        write_clips(tmp_path / name, indices)
    assert get_split(create_learner(tmp_path)) == ({0, 1, 2, 3}, {4})
    assert "4 train, 1 valid, 2 test" in caplog.text and "1 (unnamed)" in caplog.text


@pytest.mark.parametrize(("suffix", "rate"), [("flac", None), ("mp3", None), ("wav", 16000)])
def test_copies_in_another_format_are_on_one_side(tmp_path, suffix, rate):
    write_clips(tmp_path / "wav", range(8))
    write_clips(tmp_path / "converted", range(8), suffix, rate)
    train, valid = get_split(create_learner(tmp_path))
    assert valid and train == set(range(8)) - valid


def test_renamed_copy_of_a_test_clip_is_not_trained_on(tmp_path):
    write_clips(tmp_path / "train", range(5), "flac")
    write_clips(tmp_path / "valid", [5])
    (write_clips(tmp_path / "test", [2]) / "clip-2.wav").rename(tmp_path / "test/other-2.wav")
    assert get_split(create_learner(tmp_path)) == ({0, 1, 3, 4}, {5})


def test_corpus_of_one_repeated_recording_holds_nothing_out(tmp_path):
    shutil.copy(write_clips(tmp_path, [0]) / "clip-0.wav", tmp_path / "copy-0.wav")
    corpus = vocnb.Corpus.open(tmp_path)
    assert (len(corpus.train), corpus.valid) == (2, [])


def test_zero_padded_clips_are_not_copies(tmp_path):
    for path in list(write_clips(tmp_path, range(6)).iterdir()):
        audio = vocnb.load_audio(path)
        vocnb.Audio(torch.nn.functional.pad(audio.samples, (0, 9 * audio.rate)), audio.rate).save(path)
    assert len(vocnb.Corpus.open(tmp_path).valid) == 1


def test_clips_of_an_earlier_run_are_recognized_in_another_format(tmp_path):
    first = create_learner(write_clips(tmp_path / "wav", range(8)), tmp_path / "run")
    first.fit_steps(1)
    converted = write_clips(tmp_path / "converted", range(8), "flac", 16000)
    assert get_indices(vocnb.Corpus.open(converted).valid) != get_split(first)[1]
    assert get_split(create_learner(converted, init=tmp_path / "run")) == get_split(first)


def test_generated_audio_is_excluded(cli, tmp_path, caplog):
    corpus = write_clips(tmp_path / "corpus", range(4))
    expected = vocnb.Corpus.open(corpus)
    assert cli("vocode", VOCODER, corpus, "--out", corpus / "generated")[0] == 0
    vocnb.load(VOCODER).resynthesize(corpus / "clip-0.wav").save(corpus / "again.flac")
    actual = vocnb.Corpus.open(corpus)
    assert (actual.train, actual.valid) == (expected.train, expected.valid)
    assert "excluded 5 files that vocnb generated" in caplog.text

    (tmp_path / "all.txt").write_text("\n".join(str(path) for path in corpus.rglob("*.*")))
    assert {clip.path for clip in vocnb.Corpus.open(tmp_path / "all.txt").clips} == set(corpus.glob("clip-*"))
    assert len(vocnb.Corpus.open(corpus / "generated").clips) == 4


def test_clips_of_earlier_runs_are_not_held_out_after_the_corpus_grows(tmp_path):
    # The clips that the full corpus would hold out are the first run's training clips.
    corpus = write_clips(tmp_path / "corpus", range(30))
    automatic_valid = get_indices(vocnb.Corpus.open(corpus).valid)
    first_corpus = write_clips(tmp_path / "first-corpus", automatic_valid | {28, 29})
    (first_corpus / "valid.txt").write_text(f"clip-{max({28, 29} - automatic_valid)}")
    first = create_learner(first_corpus, tmp_path / "first")
    first.fit_steps(1)
    assert get_split(first)[0] >= automatic_valid

    second = create_learner(corpus, tmp_path / "second", init=tmp_path / "first/best")
    second.fit_steps(1)
    assert get_split(second)[1] > get_split(first)[1] and get_split(second)[1].isdisjoint(get_split(first)[0])

    shutil.rmtree(tmp_path / "first")
    assert get_split(create_learner(corpus, tmp_path / "second")) == get_split(second)
    write_clips(corpus, range(30, 48))
    third_valid = get_split(create_learner(corpus, init=tmp_path / "second"))[1]
    assert third_valid >= get_split(second)[1] and third_valid.isdisjoint(get_split(second)[0])


def test_ambiguous_columns_are_rejected_until_they_are_named(cli, tmp_path):
    corpus = write_clips(tmp_path / "corpus", range(3))
    (corpus / "metadata.csv").write_text("".join(f"clip-{index}|alice|EN|Take {index}.\n" for index in range(3)))
    train_command = "train", "fregrad", corpus, "--preset", "tiny", "--steps", 1, "--out", tmp_path / "run"
    for command in ("check", corpus), train_command:
        refused(cli(*command), "line 1: 'clip-0|alice|EN|Take 0.'", "--columns")
    status, report, _ = cli("check", corpus, "--columns", "id,speaker,language,text")
    assert status == 0 and "speaker='alice', text='Take " in report

    assert cli(*train_command, "--columns", "id|speaker|-|text")[0] == 0
    assert create_learner(corpus, tmp_path / "run").dls.train.dataset[0].clip.text.startswith("Take")


def test_metadata_row_without_a_clip_is_reported(cli, tmp_path, caplog):
    write_clips(tmp_path, range(2))
    (tmp_path / "metadata.csv").write_text("clip-0|One.\nclip-1|Two.\nclip-9|Ten.")
    assert "line 3: 'clip-9' matches no audio file" in cli("check", tmp_path)[1]
    create_learner(tmp_path)
    assert "line 3: 'clip-9' matches no audio file" in caplog.text


def test_unreadable_metadata_stops_only_a_system_that_needs_text(tmp_path):
    write_clips(tmp_path, range(2))
    (tmp_path / "metadata.csv").write_text("clip-0|One.\nclip-1|Café.", "cp1252")
    assert len(get_split(create_learner(tmp_path))[0]) == 1
    with pytest.raises(vocnb.VocnbError, match=r"metadata.csv: is not UTF-8 text, at line 2"):
        vocnb.learner("styletts2-first", tmp_path, "tiny")


def test_upstream_list_resolves_from_audio_root(cli, tmp_path):
    write_clips(tmp_path / "data/train-clean-100/103", range(3))
    (tmp_path / "code/lists").mkdir(parents=True)
    for name, indices in {"train-full.txt": [0, 1], "val-full.txt": [2]}.items():
        (tmp_path / "code/lists" / name).write_text("".join(f"train-clean-100/103/clip-{n}|Text.\n" for n in indices))
    train_list = tmp_path / "code/lists/train-full.txt"
    assert "--audio-root" in cli("check", train_list)[1]
    assert get_split(create_learner(train_list, audio_root=tmp_path / "data")) == ({0, 1}, {2})


def test_vocode_selects_held_out_clips_and_eval_counts_training_clips(cli, tmp_path):
    corpus = write_clips(tmp_path / "corpus/ann", range(3)).parent
    for index, path in enumerate(sorted(write_clips(corpus / "bob", range(3, 6)).iterdir())):
        path.rename(path.with_stem(f"clip-{index}"))  # the speakers share their file names
    learn = vocnb.learner("gan", corpus, "tiny", tmp_path / "run", **QUICK_SETTINGS)
    learn.fit_steps(1)
    assert cli("vocode", tmp_path / "run", corpus, "--split", "valid", "--out", tmp_path / "valid")[0] == 0
    assert cli("vocode", tmp_path / "run", corpus, "--out", tmp_path / "all")[0] == 0

    options = "--metrics", "mel", "--out", tmp_path / "scores.json"
    status, table, _ = cli("eval", corpus, tmp_path / "valid", tmp_path / "all", *options)
    files = json.loads((tmp_path / "scores.json").read_text())["files"]
    valid_name = learn.dls.valid.dataset[0].clip.name
    assert status == 0 and "training clips" in table
    assert [row["name"] for row in files if not row["training_clip"]] == [valid_name, valid_name]
    assert sum(row["training_clip"] for row in files) == 5
