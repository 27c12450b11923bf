"""vocnb eval and vocnb compare, as a user types them."""

import csv
import json
import math
import shutil
import sys
from functools import partial

import pesq
import pystoi
import pytest
import torch
from conftest import refused

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.systems.registry import find_system

SIGNAL = "--metrics", "mel,mrstft,mcd,f0_rmse,voicing_error,pesq,stoi"


@pytest.fixture
def folders(tmp_path):
    torch.manual_seed(0)
    for name, seconds in ("=cmd()", 2), ("b", 1.5):
        clean = example_speech(seconds).resample(16000)
        clean.save(tmp_path / "ref" / f"{name}.flac")
        clean.resample(48000).save(tmp_path / "copy" / f"{name}.WAV")
        vocnb.Audio(clean.samples + 0.01 * torch.randn_like(clean.samples), 16000).save(
            tmp_path / "noisy" / f"{name}.wav"
        )
    return [tmp_path / name for name in ("ref", "copy", "noisy")]


def test_scores_are_the_packages_own(cli, folders, tmp_path):
    status, printed, _ = cli("eval", *folders, *SIGNAL, "--json", "--out", tmp_path / "a.csv")
    copy, noisy = (json.loads(printed)[str(each)] for each in folders[1:])
    assert status == 0 and all(copy[name] < noisy[name] for name in ("mel", "mrstft", "mcd"))
    pairs = [
        [vocnb.load_audio(file).samples.numpy() for file in (reference, folders[2] / f"{reference.stem}.wav")]
        for reference in folders[0].iterdir()
    ]
    assert noisy["stoi"] == pytest.approx(sum(pystoi.stoi(*pair, 16000) for pair in pairs) / 2, abs=1e-6)
    assert noisy["pesq"] == pytest.approx(sum(pesq.pesq(16000, *pair) for pair in pairs) / 2, abs=1e-6)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == ["'=cmd().flac", "b.flac"] * 2


def test_a_bad_file_costs_only_itself(cli, folders):
    (folders[2] / "b.wav").write_text("not audio")
    status, printed, errors = cli("eval", folders[0], folders[2], "--metrics", "stoi", "--json")
    assert status == 1 and "b.wav: is not audio" in errors and json.loads(printed)[str(folders[2])]["stoi"] > 0.8


def test_a_missing_package_leaves_its_metric_out_unless_it_was_asked_for(cli, folders, monkeypatch, caplog):
    for module in ("pesq", "pyworld", "resemblyzer", "jiwer"):
        monkeypatch.setitem(sys.modules, module, None)
    assert vocnb.evaluate(*folders[:2], whisper="unused").metrics == ["mel", "mrstft", "stoi"]
    assert "pesq is left out" in caplog.text
    refused(cli("eval", *folders, "--metrics", "pesq"), "'eval' extra")


def test_mistakes_are_refused_before_any_work(cli, folders, tmp_path):
    refused(cli("eval", folders[0], tmp_path / "typo"), "typo: is not a folder")
    refused(cli("eval", *folders, "--out", tmp_path / "a.xlsx"), ".csv, .json or .md")
    example_speech().save(tmp_path / "other/c.wav")
    refused(cli("eval", folders[0], tmp_path / "other"), "c.wav: has no namesake")


def test_runs_record_their_code(cli, tiny_run):
    (code,) = json.loads((tiny_run / "run.json").read_text())["code"]
    status, printed, _ = cli("compare", tiny_run)
    assert status == 0 and code["hash"] in printed and "45 clips, hash" in printed
    refused(cli("compare", tiny_run / "model"), "is not a run")


def test_two_schedules_on_the_same_clips(tiny_run):
    model, corpus = vocnb.load(tiny_run), vocnb.Corpus.open(DEMO_CORPUS)
    systems = {name: partial(model.resynthesize, steps=steps) for name, steps in dict(fast=2, again=2, full=12).items()}
    gaps = vocnb.evaluate(corpus, systems, metrics=["mel"]).tests().set_index(["system", "against"])["mean"]
    assert gaps["again", "fast"] == 0 and abs(gaps["full", "fast"]) > 0.01


@pytest.mark.parametrize("reference_peak", [0.02, 0.3, 0.99])
def test_scaled_16_bit_copy_scores_near_zero_and_reports_its_gain(cli, tmp_path, reference_peak):
    speech = example_speech(2)
    reference = vocnb.Audio(speech.samples * reference_peak / speech.samples.abs().max(), speech.rate)
    reference = vocnb.load_audio(reference.save(tmp_path / "reference/a.wav"))
    gain = 0.95 / float(reference.samples.abs().max())
    vocnb.Audio(reference.samples * gain, reference.rate).save(tmp_path / "copy/a.wav")
    directories = [tmp_path / "reference", tmp_path / "copy"]
    _, stdout, _ = cli("eval", *directories, "--griffin-lim", "--metrics", "mel,mrstft,mcd", "--json")
    copy_means, baseline_means = json.loads(stdout).values()
    for metric in ("mel", "mrstft", "mcd"):
        assert copy_means[metric] < 0.1 * baseline_means[metric]
    assert copy_means["gain_db"] == pytest.approx(20 * math.log10(gain), abs=0.01)


def test_evaluate_accepts_a_list_or_an_iterator(folders):
    reference, *generated = folders
    expected = vocnb.evaluate(reference, *generated, metrics=["mel"]).means
    assert vocnb.evaluate(reference, generated, metrics=["mel"]).means == expected
    assert vocnb.evaluate(reference, iter(generated), metrics=["mel"]).means == expected


def test_directories_without_a_common_file_are_rejected(cli, folders):
    (folders[1] / "b.WAV").unlink()
    (folders[2] / "=cmd().wav").unlink()
    refused(cli("eval", *folders), "Evaluate them separately")


def copy_run(run_directory, output_directory, seed, **changes):
    "Copy a run with another `seed` and `changes` to its run.json. A change to `None` removes the key."
    shutil.copytree(run_directory, output_directory, ignore=shutil.ignore_patterns("samples", "tensorboard"))
    record = json.loads((output_directory / "run.json").read_text())
    record |= dict(system_class="vocnb.Baseline", system_source="")
    record |= changes
    record["settings"]["seed"] = seed
    record = {key: value for key, value in record.items() if value is not None or key not in changes}
    (output_directory / "run.json").write_text(json.dumps(record))
    return str(output_directory)


@pytest.mark.parametrize("field", ["system_class", "system_source", "init", "corpus"])
def test_different_experiments_are_not_pooled_as_seeds(tiny_run, tmp_path, field):
    baseline = copy_run(tiny_run, tmp_path / "baseline", seed=0)
    variant = copy_run(tiny_run, tmp_path / "variant", seed=1, **{field: "different"})
    repeat = copy_run(tiny_run, tmp_path / "repeat", seed=2)
    runs = vocnb.compare_runs([baseline, variant, repeat])
    assert runs.recipes == [[baseline, repeat], [variant]]
    assert runs.table.loc[field, variant] == "different"


def test_runs_without_a_recorded_class_are_not_pooled(tiny_run, tmp_path):
    paths = [copy_run(tiny_run, tmp_path / str(seed), seed, system_class=None, system_source=None) for seed in (0, 1)]
    assert vocnb.compare_runs(paths).recipes == [[path] for path in paths]


def test_a_trained_subclass_is_not_pooled_with_its_base_class(tmp_path):
    class Subclass(find_system("fregrad")):
        pass

    paths = [str(tmp_path / name) for name in ("base", "subclass")]
    for seed, system in enumerate(["fregrad", Subclass]):
        vocnb.learner(system, DEMO_CORPUS, "tiny", paths[seed], seed=seed, sample_clips=0, valid_batches=1).fit_steps(1)
    runs = vocnb.compare_runs(paths)
    assert runs.recipes == [[path] for path in paths]
    assert runs.table.loc["system_class", paths[1]].endswith("Subclass")


def test_training_clip_with_the_file_name_of_a_held_out_clip_is_not_scored(tiny_run, tmp_path):
    for name in ("alice/1.wav", "bob/1.wav", "bob/2.wav"):
        example_speech(0.5 + len(name) / 100).save(tmp_path / "corpus" / name)
    runs = vocnb.compare_runs(copy_run(tiny_run, tmp_path / "run", seed=0, held_out=["alice/1.wav"]))
    with pytest.raises(vocnb.VocnbError, match="has no clip that"):
        runs.evaluate(tmp_path / "corpus/bob", metrics=["mel"])
