"""Every kind of loaded model pickles and deep-copies, before and after synthesis."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from conftest import TESTS
from torch.testing import assert_close

import vocnb
from vocnb.dsp.audio import Audio
from vocnb.dsp.examples import example_speech
from vocnb.infer.converter import Converter
from vocnb.infer.load import read_model
from vocnb.infer.speaker import Speaker

MODEL_DIRECTORIES = [
    "format-1",
    "format-1-gans/bigvgan",
    "format-1-gans/istft",
    "format-1-gans/vec2wav",
    "format-1-styletts2",
    "format-1-wavenets/ae-wavenet",
    "format-1-wavenets/student",
    "format-1-wavenets/student/teacher",
]


def synthesize_samples(model):
    speech = example_speech(1)
    if isinstance(model, Speaker):
        return model.say("Hello.", voice=torch.zeros(2 * model.network.config.style_dim)).samples
    if isinstance(model, Converter):
        return model.resynthesize(speech).samples
    speakers = getattr(model, "speakers", ())
    options = dict(speaker=speakers[0]) if len(speakers) > 1 else {}
    return model.resynthesize(Audio(speech.samples[4000:6000], speech.rate), **options).samples


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES)
def test_copies_synthesize_the_same_samples(directory):
    model = vocnb.load(TESTS / directory, "cpu")
    copies = [copy_by_pickle(model), copy.deepcopy(model)]
    expected = synthesize_samples(model)
    copies += [copy_by_pickle(model), copy.deepcopy(model)]
    for model_copy in copies:
        assert_close(synthesize_samples(model_copy), expected)


def test_styletts2_loads_without_english_symbols(tmp_path, caplog):
    stored = read_model(TESTS / "format-1-styletts2/model")
    letter_count = len(stored.architecture["symbols"]) - 1
    symbols = "_" + "".join(chr(ord("가") + index) for index in range(letter_count))
    replace(stored, architecture=stored.architecture | dict(symbols=symbols)).write(tmp_path / "model")
    model = vocnb.load(tmp_path / "model", "cpu")
    speech = model.say("가각간", phonemes=True, voice=torch.zeros(2 * model.network.config.style_dim))
    assert speech.phonemes == "가각간" and speech.samples.any()
    assert not caplog.messages
