"""A system with two updates a step. Run as a script, it trains for `test_distributed.py`."""

import sys

import torch
from fastai.callback.core import Callback
from torch import nn
from torch.nn.functional import softplus

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.systems.optimizers import OptimizerConfig
from vocnb.systems.system import Settings, System, Update


class ToyGAN(System):
    "Learns to shift noise to a mean of 3. The critics start at step 2, and only some items have a penalty."

    def __init__(self, settings):
        super().__init__(settings)
        self.generator = nn.Linear(1, 1)
        self.near, self.far = (nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)) for _ in range(2))

    def optimizers(self):
        own = self.settings.optimizer
        return {"generator": own, "near": own, "far": OptimizerConfig("sgd", own.lr / 2)}

    def loss(self, x, sign):
        return softplus(sign * self.near(x)).mean() + softplus(sign * self.far(x)).mean()

    def halve(self):
        self.generator.weight.grad /= 2

    def updates(self, batch, step):
        real, fake = 3 + batch.randn(32, 1, purpose="real"), self.generator(batch.randn(32, 1))
        if step >= 2:
            yield Update("critic", ["near", "far"], {"real": self.loss(real, -1), "fake": self.loss(fake.detach(), 1)})
        yield Update("generator", ["generator"], {"fool": self.loss(fake, -1)}, after_reduce=self.halve)
        chosen = batch.randint(4) == 0
        again = self.generator(batch.randn(1))[chosen]
        yield Update(
            "penalty", ["generator"], {"gap": (again - 3).square().sum() / len(batch) / 100} if chosen.any() else {}
        )


ToyGAN.presets = {"small": ToyGAN.amend(Settings(), dict(lr=0.02, betas=(0.5, 0.9), batch_size=5, segment_frames=1))}


class Record(Callback):
    "Keeps each update's gradient, and checks after each step that all ranks hold the same state."

    def __init__(self):
        self.gradients = []

    def before_step(self):
        self.gradients.append(torch.cat([weight.grad.flatten() for weight in self.trainable]))

    def after_batch(self):
        first, *others = self.ranks.gather([self.model.state_dict(), self.ema.state_dict()])
        for other in others:
            torch.testing.assert_close(other, first, atol=0, rtol=0)


def toy(system=ToyGAN, **options):
    return vocnb.learner(system, DEMO_CORPUS, **dict(device="cpu", precision="fp32", valid_batches=1) | options)


if __name__ == "__main__":
    learn = toy(out=sys.argv[1], cbs=[Record()])
    learn.fit_steps(8)
    if learn.ranks.leads:
        torch.save((learn.ranks.size, learn.record.gradients), sys.argv[2])
