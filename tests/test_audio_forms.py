"""One clip as people save it, and files that are no use, through every command that reads audio."""

import csv
import json
import shutil

import pytest
import torch
from conftest import TESTS, contents

import vocnb
from vocnb.data.cache import cache_corpus

VOCODER, CONVERTER = TESTS / "format-1-gans/istft", TESTS / "format-1-gans/vec2wav"


@pytest.fixture(scope="module")
def forms(speech):
    if not (folder := speech.parent / "audio-forms").is_dir():
        pytest.skip("needs audio-forms/ beside VOCNB_SPEECH")
    return folder


@pytest.fixture(scope="module")
def rows(forms):
    return list(csv.DictReader((forms / "expected.csv").read_text("utf-8").splitlines()))


CAUSES = {"empty": "is empty", "header-only": "holds no samples", "text": "is not audio", "nan": "NaN"}


def usable(rows, forms, errors):
    "The rows of the files that `errors` does not refuse, once each refusal is known to be right."
    kept = []
    for row in rows:
        said = [line for line in errors.splitlines() if f"{forms / row['file']}:" in line and "to mono" not in line]
        assert row["outcome"] == "either" or bool(said) == (row["outcome"] == "error"), (row["file"], errors)
        assert all(CAUSES.get((forms / row["file"]).stem, "") in line for line in said)
        kept += [row] * (not said)
    return kept


def likeness(first, second):
    length = min(len(first), len(second))
    return torch.stack([first[:length], second[:length]]).corrcoef()[0, 1]


@pytest.mark.parametrize("command", ["vocode", "convert"])
def test_synthesis(cli, forms, rows, tmp_path, command, caplog):
    model, *like = [VOCODER] if command == "vocode" else [CONVERTER, "--like", forms / "reference.wav"]
    status, printed, errors = cli(command, model, forms, *like, "--out", tmp_path)
    kept = usable(rows, forms, errors)
    assert status == 1 and len(set(printed.splitlines())) == len(kept) == len(contents(tmp_path))
    assert "stereo.wav: mixed 2 channels to mono" in caplog.text

    loaded, mel = vocnb.load(model), vocnb.Features()
    for row in kept:
        source, name = forms / row["file"], row["file"].rpartition("/")[2]
        made = vocnb.load_audio(tmp_path / f"{name.replace('.', '-') if 'clip.' in name else source.stem}.wav")
        assert made.rate == loaded.rate and made.seconds == pytest.approx(float(row["seconds"]), abs=0.002), name
        wanted = loaded.resynthesize(source) if command == "vocode" else loaded.convert(source, like=like[1])
        assert (made.samples - wanted.samples.clamp(-1, 1)).abs().max() < 1e-4, name
        if command == "vocode" and row["correlation"]:
            pair = (mel.analyse(each)[1][:40].flatten() for each in (made, vocnb.load_audio(forms / "reference.wav")))
            assert likeness(*pair) > 0.85, name
    if command == "vocode":
        assert vocnb.load_audio(tmp_path / "silence.wav").samples.abs().max() < 1e-3


def test_silence_is_no_prompt(cli, forms, tmp_path):
    like = "--like", forms / "bad/silence.wav"
    status, _, errors = cli("convert", CONVERTER, forms / "reference.wav", *like, "--out", tmp_path)
    assert status == 1 and "silence.wav: is silent" in errors


def test_check(cli, forms, rows):
    status, report, _ = cli("check", forms)
    assert status == 1 and len(usable(rows, forms, report.partition("unreadable:")[2])) >= 20
    assert "silence.wav: 100% silence" in report and "short-20ms.wav: 20 ms" in report
    measured = {each.clip.name: each for each in vocnb.check(forms).measured}
    for row in (row for row in rows if row["outcome"] == "ok"):
        assert (measured[row["file"]].rate, measured[row["file"]].channels) == (int(row["rate"]), int(row["channels"]))


def test_eval(cli, forms, rows, tmp_path):
    for row in rows:
        (tmp_path / "ref" / row["file"]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(forms / "reference.wav", tmp_path / "ref" / row["file"])
    metrics = "--metrics", "mel,mrstft,mcd,f0_rmse,voicing_error,pesq,stoi"
    status, _, errors = cli("eval", tmp_path / "ref", forms, *metrics, "--out", tmp_path / "a.json")
    scored = {row["name"]: row for row in json.loads((tmp_path / "a.json").read_text())["files"]}
    assert status == 1 and set(scored) == {row["file"] for row in usable(rows, forms, errors)}
    for row in rows:
        if row["file"] in scored:
            assert (scored[row["file"]]["stoi"] > 0.95) == bool(row["correlation"]), row["file"]


def test_train(cli, forms, rows, tmp_path, caplog):
    command = "train", "gan", "--preset", "tiny", "--steps", 2, "--out", tmp_path / "run"
    status, _, errors = cli(*command, forms)
    assert status == 1 and not (tmp_path / "run").exists()
    kept = {str(forms / row["file"]): row for row in usable(rows, forms, errors)}
    (listed := tmp_path / "list.txt").write_text("\n".join(kept), "utf-8")
    assert cli(*command, listed)[0] == 0 and "mixed 2 clips with several channels" in caplog.text

    reference = vocnb.load_audio(forms / "reference.wav").samples
    train, valid = cache_corpus(vocnb.Corpus.open(listed), vocnb.Features())
    for clip in train + valid:
        if correlation := kept[str(clip.clip.path)]["correlation"]:
            assert likeness(clip.read()[0], reference) > float(correlation) - 0.01, clip.clip.name
