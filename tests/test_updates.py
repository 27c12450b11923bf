"""Several updates a step, on a toy GAN."""

import pytest
import torch
from fastai.callback.core import Callback
from torch.testing import assert_close
from toy_gan import Record, ToyGAN, toy

from vocnb.systems.system import Update


def test_it_is_the_textbook_loop():
    learn = toy()
    gan = ToyGAN(learn.settings)
    gan.load_state_dict(learn.model.state_dict())
    learn.fit_steps(6)

    generator, near = (torch.optim.Adam(part.parameters(), 0.02, (0.5, 0.9)) for part in (gan.generator, gan.near))
    critics = [near, torch.optim.SGD(gan.far.parameters(), 0.01, momentum=0.9)]
    for step in range(6):
        for update in gan.updates(learn.dls.train.batch(step), step):
            gan.zero_grad(set_to_none=False)
            if update.losses:
                sum(update.losses.values()).backward()
            if update.name == "generator":
                gan.halve()
            for optimizer in critics if update.name == "critic" else [generator]:
                optimizer.step()
    assert_close(learn.model.state_dict(), gan.state_dict())


def test_an_update_reaches_only_its_parts():
    class Watch(Callback):
        def after_pred(self):
            self.before = {name: weight.clone() for name, weight in self.model.named_parameters()}

        def before_step(self):
            reached = {name.split(".")[0] for name, weight in self.model.named_parameters() if weight.grad is not None}
            assert reached == set(self.update.parts)

        def after_step(self):
            moved = {n.split(".")[0] for n, w in self.model.named_parameters() if not torch.equal(w, self.before[n])}
            seen.append((self.step, self.update.name, sorted(moved)))

    seen = []
    toy().fit_steps(3, cbs=[Watch()])
    assert [name for step, name, _ in seen if step == 1] == ["generator", "penalty"]
    assert seen[4:6] == [(2, "critic", ["far", "near"]), (2, "generator", ["generator"])]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_it_learns(precision):
    learn = toy(precision=precision)
    learn.fit_steps(300)
    assert_close(learn.ema.average.bias.item(), 3.0, atol=0.4, rtol=0)


def test_gradients_accumulate_by_update_name():
    # Until the critics start, nothing that an update reads is changed within the step before the last share.
    class TwoLosses(ToyGAN):
        def updates(self, batch, step):
            noise = batch.randn(1)
            shared = self.generator(noise).tanh()
            yield Update("first", ["near"], {"loss": self.near(shared).square().mean()}, retain_graph=True)
            yield Update("second", ["far", "generator"], {"loss": self.far(shared).square().mean()})

    whole, split = toy(TwoLosses, cbs=[Record()]), toy(TwoLosses, accumulate=2, cbs=[Record()])
    for learn in (whole, split):
        learn.fit_steps(4)
    assert len(split.record.gradients) == 8
    assert_close(split.record.gradients, whole.record.gradients)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_resume_restores_every_optimiser_and_scaler(tmp_path, precision):
    unbroken = toy(precision=precision)
    unbroken.fit_steps(12)
    toy(out=tmp_path, precision=precision).fit_steps(5)
    resumed = toy(out=tmp_path, precision=precision)
    resumed.fit_steps(12)
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
