"""Other machines: no compiler, no network, an old CPU, another locale, and processes that are spawned."""

import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch
from conftest import TESTS, close
from torch.testing import assert_close

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS, example_speech

BARE = """
import sys, torch, vocnb
from vocnb.cli import main

def no_network(event, _):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event

sys.addaudithook(no_network)
folder, bigvgan, corpus = sys.argv[1:]
assert torch.backends.cpu.get_cpu_capability() != "AVX512"
assert main(["vocode", bigvgan, f"{folder}/in", "--out", f"{folder}/out"]) == 0
vocnb.load(bigvgan, precision="bf16").resynthesize(f"{folder}/a.wav").save(f"{folder}/out/kernels.wav")
assert main(["train", "gan", f"{folder}/train.txt", "--preset", "tiny", "--steps", "1", "--out", f"{folder}/run"]) == 0
assert vocnb.Corpus.open(f"{folder}/train.txt").clips[0].text == "\\u00f0\\u0259 k\\u02c8\\u00e6t"
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="imitates an old x86 Linux")
def test_a_bare_old_machine(tmp_path):
    model = vocnb.load(bigvgan := TESTS / "format-1-gans/bigvgan")
    clip = example_speech(0.5).save(tmp_path / "in/café.wav")
    example_speech(0.5).save(tmp_path / "a.wav")
    (tmp_path / "train.txt").write_text("a.wav|ðə kˈæt", "utf-8")
    machine = dict(PATH="", CC="absent", CXX="absent", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    machine |= dict(NUMBA_CPU_NAME="generic", NUMBA_CACHE_DIR=str(tmp_path / "kernels"), ATEN_CPU_CAPABILITY="default")
    machine |= dict(ONEDNN_MAX_CPU_ISA="SSE41", MKL_ENABLE_INSTRUCTIONS="SSE4_2")
    command = [sys.executable, "-c", BARE, tmp_path, bigvgan, DEMO_CORPUS]
    done = subprocess.run(command, env=os.environ | machine, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stderr
    close(vocnb.load_audio(tmp_path / "out/café.wav").samples, model.resynthesize(clip).samples)
    ours, theirs = model.resynthesize(clip).samples, vocnb.load_audio(tmp_path / "out/kernels.wav").samples
    assert (ours - theirs).norm() < 0.05 * ours.norm()  # in bfloat16, which that processor lacks


def test_every_loader_works_in_a_spawned_process():
    "The Learner loads in its own process, and starts its ranks afresh (see test_jupyter). A user's workers can too."
    options = dict(sample_clips=0, device="cpu")
    loaders = [vocnb.learner(name, DEMO_CORPUS, "tiny", **options).dls.valid for name in ("gan", "wavenet", "vec2wav")]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        for loader in loaders:
            theirs, ours = pool.apply(loader.batch, [0]), loader.batch(0)
            assert_close((theirs.audio, theirs.mel), (ours.audio, ours.mel))
            assert all(each.is_cpu for each in vars(theirs).values() if isinstance(each, torch.Tensor))
