"""Model directories, tables, pages and exports replace only vocnb's own earlier output."""

import shutil
from dataclasses import replace

import pytest
import torch
from conftest import TESTS, contents, refused
from torch.testing import assert_close

import vocnb
from vocnb.dsp.examples import example_speech
from vocnb.infer.folder import StoredModel

MODEL_DIRECTORY = TESTS / "format-1/model"
FOREIGN_CONTENT = '{"model_type": "bert"}'


@pytest.fixture
def model():
    return vocnb.load(MODEL_DIRECTORY)


def write_foreign_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(FOREIGN_CONTENT)


def test_save_replaces_a_model_only_with_overwrite(model, tmp_path):
    replace(model.stored(), training={"step": torch.tensor(5)}).write(tmp_path)
    write_foreign_file(tmp_path / "README.md")
    expected_contents = contents(tmp_path)
    other_model = vocnb.load(TESTS / "format-1-gans/istft")
    with pytest.raises(vocnb.VocnbError, match="overwrite=True"):
        other_model.save(tmp_path)
    assert contents(tmp_path) == expected_contents

    other_model.save(tmp_path, overwrite=True)
    assert_close(vocnb.load(tmp_path).network.state_dict(), other_model.network.state_dict())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "config.json", "model.safetensors"]


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "training.pt", "model/model.safetensors"])
def test_save_rejects_foreign_files(model, tmp_path, name, overwrite):
    write_foreign_file(tmp_path / name)
    expected_contents = contents(tmp_path)
    with pytest.raises(vocnb.VocnbError, match="Choose another output directory"):
        model.save(tmp_path, overwrite=overwrite)
    assert contents(tmp_path) == expected_contents


@pytest.mark.parametrize("subdirectory", [".", "model", "best"])
def test_save_rejects_a_run_and_its_models(model, tmp_path, subdirectory):
    run_directory = shutil.copytree(MODEL_DIRECTORY.parent, tmp_path / "run")
    with pytest.raises(vocnb.VocnbError, match="belongs to a training run"):
        model.save(run_directory / subdirectory, overwrite=True)


def test_write_with_replace_repairs_a_partial_directory(model, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"truncated")
    model.stored().write(tmp_path, replace=True)
    assert_close(StoredModel.read(tmp_path).weights, model.network.state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("command", "foreign_name"),
    [
        ("import absent.pt --out out", "out/model.safetensors"),
        ("demo --out out", "out/index.html"),
        ("demo --out out", "out/original.wav"),
        ("demo --out out", "out/resynthesized.wav"),
        ("eval absent absent --out metadata.csv", "metadata.csv"),
        ("eval absent absent --out config.json", "config.json"),
        ("eval absent absent --out README.md", "README.md"),
        ("listen absent --out test.html", "test.html"),
        ("listen absent --out test.html", "test.key.json"),
        ("export ljspeech --onnx model.onnx", "model.onnx"),
    ],
)
def test_command_rejects_a_foreign_output_before_any_work(cli, tmp_path, monkeypatch, command, foreign_name):
    monkeypatch.chdir(tmp_path)
    write_foreign_file(tmp_path / foreign_name)
    expected_contents = contents(tmp_path)
    refused(cli(*command.split()), foreign_name, "would be overwritten")
    assert contents(tmp_path) == expected_contents


@pytest.mark.parametrize(
    "command", ["eval clips clips --metrics mel --out a.csv --out a.json --out a.md", "listen clips --out test.html"]
)
def test_command_replaces_its_own_output(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    example_speech(1).save("clips/a.wav")
    for _ in range(2):
        status, _, stderr = cli(*command.split())
        assert status == 0, stderr
