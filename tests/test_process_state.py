"""No call changes the global random generators or the garbage collector's settings, from any thread."""

import gc
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from conftest import TESTS
from torch.testing import assert_close

import vocnb
from vocnb.core.devices import plainly
from vocnb.dsp.examples import DEMO_CORPUS, example_speech

MODEL_DIRECTORIES = sorted(path.parent for path in TESTS.glob("format-1*/**/config.json"))


def get_process_state():
    return dict(
        torch=torch.get_rng_state().numpy().tobytes(),
        numpy=[np.asarray(value).tolist() for value in np.random.get_state()],
        python=random.getstate(),
        gc=(gc.isenabled(), gc.get_threshold()),
    )


@contextmanager
def assert_process_state_unchanged():
    expected = get_process_state()
    yield
    assert [name for name, value in get_process_state().items() if value != expected[name]] == []


def test_concurrent_loads_do_not_disturb_a_drawing_thread():
    torch.manual_seed(7)
    expected_generator = torch.Generator().manual_seed(7)
    expected_thresholds = gc.get_threshold()
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(vocnb.load, directory, "cpu") for directory in MODEL_DIRECTORIES]
        while not all(future.done() for future in futures):
            assert torch.equal(torch.rand(2), torch.rand(2, generator=expected_generator))
            wait(futures, timeout=0.001)
    assert {future.result().kind for future in futures} == {"vocoder", "converter", "speaker"}
    assert torch.equal(torch.get_rng_state(), expected_generator.get_state())
    assert gc.get_threshold() == expected_thresholds


@pytest.mark.parametrize("directory", MODEL_DIRECTORIES, ids=lambda path: str(path.relative_to(TESTS)))
def test_inference_preserves_process_state(directory):
    with assert_process_state_unchanged(), plainly():  # without the time that compiling the kernels takes
        model = vocnb.load(directory)
        if model.kind == "speaker":
            model.say("Hello.")
        elif model.kind == "converter":
            model.convert(example_speech(0.3), like=example_speech())
        else:
            options = dict(speaker=model.speakers[0]) if getattr(model, "speakers", ()) else {}
            model.resynthesize(example_speech(0.05), **options)
        vocnb.summary(model)


def test_concurrent_training_with_dropout_matches_sequential_training():
    def train_wavenet(seed):
        settings = dict(seed=seed, dropout=0.3, sample_clips=0, valid_batches=1)
        learn = vocnb.learner("wavenet", DEMO_CORPUS, "tiny", device="cpu", **settings)
        learn.fit_steps(6)
        return learn.model.state_dict()

    with assert_process_state_unchanged():
        expected = [train_wavenet(seed) for seed in (0, 1)]
        with ThreadPoolExecutor(2) as pool:
            actual = list(pool.map(train_wavenet, (0, 1)))
    assert_close(actual, expected)


def test_first_calls_in_a_process_preserve_generators(tmp_path):
    "Libraries are imported, and the speaker encoder is built, only once in a process."
    example_speech(1.5).save(tmp_path / "a.wav")
    script = """
import random, sys, torch, vocnb
python_state = random.getstate()
torch_state = torch.get_rng_state()
vocnb.learner
vocnb.evaluate(sys.argv[1], sys.argv[1], metrics=["similarity"])
assert random.getstate() == python_state
assert torch.equal(torch.get_rng_state(), torch_state)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
