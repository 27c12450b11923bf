"""What only a GPU can show. The reference cases, and tests that name no device, also run on one if it is there."""

import math
from pathlib import Path

import pytest
import torch
from conftest import DEVICE, start
from test_device_steps import CASES

import vocnb
from vocnb.core.devices import plainly
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.lab.bench_rows import Setting, untrained
from vocnb.layers.activation import _gate_trial, passes
from vocnb.layers.adain import _adain_trial
from vocnb.layers.snake import _snake_trial

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
GPU = torch.device("cuda", 0)


def tiny(name, **options):
    options = dict(sample_clips=0, valid_batches=1) | CASES[name] | options
    return vocnb.learner(name.replace("_", "-"), DEMO_CORPUS, "tiny", **options)


def weights(learn):
    return torch.cat([each.detach().flatten() for each in learn.model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trial", [_gate_trial, _snake_trial, _adain_trial])
def test_fused_kernels_are_used(trial, dtype):
    assert passes(trial, GPU, dtype)


@pytest.mark.parametrize(
    ("name", "changes"), [("fregrad", {}), ("student", {}), ("gan", {}), ("gan", dict(generator="bigvgan"))]
)
def test_default_synthesis_is_within_35_db_of_float32(name, changes, tmp_path):
    torch.manual_seed(0)
    model, speech = untrained(name, "base", changes, Setting(GPU, None, tmp_path)), example_speech(1)
    ours = model.resynthesize(speech).samples
    with plainly():
        exact = model.resynthesize(speech).samples
    assert 20 * math.log10(exact.norm() / (ours - exact).norm()) > 35


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_every_system_trains(name, precision):
    learn = tiny(name, precision=precision)
    before = weights(learn)
    learn.fit_steps(12)
    assert weights(learn).isfinite().all() and not torch.equal(weights(learn), before)
    assert all(math.isfinite(row["loss"]) for row in learn.history)
    assert {each.is_enabled() for each in learn.mixed_precision.scalers.values()} == {precision == "fp16"}


@pytest.mark.parametrize("name", ["fregrad", "gan"])
def test_resuming(name, tmp_path):
    options = dict(precision="fp32", algorithm="sgd", lr=1e-4)
    before = weights(whole := tiny(name, **options))
    whole.fit_steps(10)
    tiny(name, out=tmp_path, **options).fit_steps(5)
    resumed = tiny(name, out=tmp_path, **options)
    assert resumed.step == 5
    resumed.fit_steps(10)
    assert (weights(resumed) - weights(whole)).norm() < 1e-2 * (weights(whole) - before).norm()


def test_nccl_with_one_rank():
    process = start("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 1, Path(__file__))
    errors = process.communicate(timeout=180)[1]
    assert process.returncode == 0, errors


if __name__ == "__main__":
    (learn := tiny("fregrad")).fit_steps(8)
    assert learn.ranks.grouped and "nccl" in torch.distributed.get_backend()
    assert math.isfinite(learn.history[-1]["loss"])
