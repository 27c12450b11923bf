"""Two ranks against one process."""

import pytest
import torch
from conftest import TESTS, start
from fastai.callback.core import Callback
from torch import nn
from torch.testing import assert_close
from toy_gan import Record, ToyGAN, toy

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.systems.system import Update


def test_torchrun_gives_the_joined_batchs_gradients(tmp_path):
    # Five items split 3 + 2, and a penalty that one rank often has no item for.
    alone = toy(cbs=[Record()])
    alone.fit_steps(8)
    launch = "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    process = start("torchrun", *launch, TESTS / "toy_gan.py", tmp_path / "run", tmp_path / "seen.pt")
    errors = process.communicate(timeout=180)[1]
    assert process.returncode == 0, errors
    ranks, gradients = torch.load(tmp_path / "seen.pt")
    assert ranks == 2
    assert_close(gradients, alone.record.gradients)
    assert toy(out=tmp_path / "run").step == 8


def test_fregrad_on_two_ranks_with_accumulation():
    def trained(**options):
        settings = dict(device="cpu", precision="fp32", algorithm="sgd", stft_weight=0.1, max_grad_norm=None)
        learn = vocnb.learner("fregrad", DEMO_CORPUS, "tiny", cbs=[Record()], **settings, **options)
        learn.fit_steps(4)
        return learn

    alone, shared = trained(), trained(devices=2, accumulate=2)
    for ours, theirs in zip(shared.record.gradients, alone.record.gradients, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert shared.history[-1]["loss"] == pytest.approx(alone.history[-1]["loss"], rel=1e-4)


class Normalised(ToyGAN):
    def __init__(self, settings):
        super().__init__(settings)
        self.generator = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.1), nn.Linear(1, 1))

    def updates(self, batch, step):
        x = batch.randn(4).view(-1, 1) * (torch.nan if "bad" in batch.names else 1)
        yield Update("fit", ["generator"], {"square": self.generator(x).square().mean()})


class SpoilRankOne(Callback):
    def before_batch(self):
        if self.training and self.step == 2 and self.ranks.rank == 1:
            self.xb[0].names[0] = "bad"


def test_one_ranks_nan_is_skipped_by_all_and_buffers_stay_equal(caplog):
    learn = toy(Normalised, devices=2, cbs=[Record(), SpoilRankOne()])
    learn.fit_steps(5)
    assert len(learn.record.gradients) == learn.model.generator[0].num_batches_tracked == 4
    assert "Skipped step 3: the fit update's loss square is not finite. Clips: bad" in caplog.text
