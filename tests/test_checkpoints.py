"""The best model, retained checkpoints, divergence, and the log of a resumed run."""

import json
import shutil

import pytest
import torch
from conftest import TESTS, contents
from fastai.callback.core import Callback
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.cli import main
from vocnb.core.files import read_checkpoint
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.systems.gan import GanSystem
from vocnb.train.run import Run

DIVERGING_COMMAND = [
    *("train", "gan", str(DEMO_CORPUS), "--preset", "tiny", "--steps", "80", "--device", "cpu"),
    *("--set", "lr=1", "warmup_steps=80", "save_every=10", "validate_every=10"),
]


def create_learner(out=None, system="fregrad", **settings):
    settings = dict(device="cpu", sample_clips=0, valid_batches=1) | settings
    return vocnb.learner(system, DEMO_CORPUS, "tiny", out, **settings)


def load_weights(source):
    return vocnb.load(source, "cpu").network.state_dict()


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def get_rows(run, split):
    rows = [row for row in Run(run).history() if row["split"] == split]
    return [{name: value for name, value in row.items() if name != "steps_per_second"} for row in rows]


@pytest.fixture(scope="module")
def diverged_run(tmp_path_factory, own_cache):
    run = tmp_path_factory.mktemp("diverged") / "run"
    assert main([*DIVERGING_COMMAND, "--out", str(run)]) == 1
    return run


def get_best_step(run):
    return min((row["mel_error"], row["step"]) for row in get_rows(run, "valid") if "mel_error" in row)[1]


def test_diverged_run_loads_as_its_best_model(diverged_run):
    best_checkpoint = Run(diverged_run).checkpoints()[get_best_step(diverged_run)]
    assert get_best_step(diverged_run) < max(Run(diverged_run).checkpoints()) < 80
    assert_equal(load_weights(diverged_run), read_checkpoint(best_checkpoint)["callbacks"]["ema"])
    assert_equal(load_weights(diverged_run / "best"), load_weights(diverged_run))


def test_resumed_diverged_run_stops_again_and_keeps_its_best_model(cli, diverged_run, tmp_path):
    run = shutil.copytree(diverged_run, tmp_path / "run")
    status, _, errors = cli(*DIVERGING_COMMAND, "--out", run)
    assert status == 1 and "Training diverged at step" in errors and str(run / "best") in errors
    assert contents(run / "best") == contents(diverged_run / "best")


def test_init_from_diverged_run_takes_the_best_discriminator(diverged_run):
    learn = create_learner(system="gan", init=diverged_run)
    expected = read_checkpoint(Run(diverged_run).checkpoints()[get_best_step(diverged_run)])["system"]
    actual = {name: weight for name, weight in learn.model.state_dict().items() if name.startswith("discriminator.")}
    assert actual
    assert_equal(actual, {name: expected[name] for name in actual})


class ScaleLoss(Callback):
    def after_pred(self):
        if self.step >= 5:
            self.update.losses["error"] = 100 * self.update.losses["error"]


def test_divergence_before_the_first_validation_is_reported(tmp_path):
    with pytest.raises(vocnb.VocnbError, match="diverged at step 10: the loss rose"):
        create_learner(tmp_path).fit_steps(10, cbs=[ScaleLoss()])
    assert not (tmp_path / "best").exists()


def test_validation_loss_far_above_the_training_loss_is_not_divergence():
    def scale_validation_loss(self):
        if not self.training:
            self.update.losses["error"] = 100 * self.update.losses["error"]

    learn = create_learner()
    learn.fit_steps(10, cbs=[Callback(after_pred=scale_validation_loss)])
    assert learn.best_model.score.value > 10 * learn.history[0]["loss"]


def test_divergence_check_can_be_disabled():
    learn = create_learner(max_regressed_validations=None)
    learn.fit_steps(10, cbs=[ScaleLoss()])
    assert learn.history[-1]["loss"] > 10 * learn.history[0]["loss"]


def test_best_score_survives_resuming_without_a_preset(tmp_path):
    create_learner(tmp_path, "gan").fit_steps(1)
    vocnb.learner("gan", DEMO_CORPUS, out=tmp_path, device="cpu").fit_steps(2)
    best_loss = min(row["loss"] for row in get_rows(tmp_path, "valid"))
    assert json.loads((tmp_path / "best/score.json").read_text())["value"] == best_loss
    assert not (tmp_path / "best-1").exists()


def test_model_that_the_user_saved_as_best_is_kept(tmp_path):
    run = shutil.copytree(TESTS / "format-1", tmp_path / "run")
    expected = contents(shutil.copytree(run / "model", run / "best"))
    vocnb.learner("fregrad", DEMO_CORPUS, out=run, device="cpu", sample_clips=0).fit_steps(5)
    assert contents(run / "best-1") == expected


def test_run_with_a_best_model_is_not_replaced(tmp_path):
    with pytest.raises(SimulatedKill):
        create_learner(tmp_path, validate_every=2).fit_steps(8, cbs=[StopAt(3, kill=True)])
    with pytest.raises(vocnb.VocnbError, match="belongs to another configuration"):
        create_learner(tmp_path, seed=1)


def test_best_model_is_renamed_when_validation_changes(tmp_path):
    create_learner(tmp_path).fit_steps(2)
    first_best = contents(tmp_path / "best")
    create_learner(tmp_path, valid_batches=2).fit_steps(4)
    assert contents(tmp_path / "best-1") == first_best
    assert json.loads((tmp_path / "best/score.json").read_text())["step"] == 4


@pytest.mark.parametrize(("keep_checkpoints", "expected"), [(None, [3, 6, 9, 12, 13, 14]), (2, [9, 12, 13, 14])])
def test_timed_saves_do_not_rotate_out_interval_checkpoints(tmp_path, keep_checkpoints, expected):
    create_learner(tmp_path, save_every=3, save_minutes=1e-9, keep_checkpoints=keep_checkpoints).fit_steps(14)
    assert list(Run(tmp_path).checkpoints()) == expected


def test_interval_checkpoints_survive_a_change_of_interval(tmp_path):
    create_learner(tmp_path, save_every=2).fit_steps(4)
    create_learner(tmp_path, save_every=None, save_minutes=1e-9).fit_steps(9)
    assert {2, 4} <= Run(tmp_path).checkpoints().keys()


def test_copied_checkpoint_loads_and_initializes_a_run(tmp_path):
    learn = create_learner(tmp_path / "run", save_every=2)
    learn.fit_steps(2)
    expected = learn.vocoder().network.state_dict()
    learn.fit_steps(4)
    checkpoint = shutil.copy(Run(tmp_path / "run").checkpoints()[2], tmp_path / "copy.pt")
    assert_equal(load_weights(checkpoint), expected)
    assert_equal(create_learner(init=checkpoint).model.denoiser.state_dict(), expected)


@pytest.mark.parametrize(
    "name", ["format-1", "format-1-wavenets/student", "format-1-gans/vec2wav", "format-1-styletts2-run"]
)
def test_format_1_checkpoint_loads_as_a_model(name):
    (checkpoint,) = Run(TESTS / name).checkpoints().values()
    assert_equal(load_weights(checkpoint), load_file(TESTS / name / "model/model.safetensors"))


@pytest.mark.parametrize("ema_decay", [0, 0.9])
def test_vocoder_is_a_snapshot(ema_decay):
    learn = create_learner(system="gan", ema_decay=ema_decay, sample_clips=1)
    speech = example_speech(0.2)
    learn.fit_steps(1)
    snapshot = learn.vocoder()
    expected = snapshot.resynthesize(speech).samples
    learn.fit_steps(3)
    assert_equal(snapshot.resynthesize(speech).samples, expected)
    assert not torch.equal(learn.vocoder().resynthesize(speech).samples, expected)


class SimulatedKill(BaseException):
    pass


class StopAt(Callback):
    order = 85  # after the checkpoint of the step

    def __init__(self, stop_step, kill):
        self.stop_step = stop_step
        self.kill = kill

    def after_batch(self):
        if self.training and self.step == self.stop_step:
            if self.kill:
                raise SimulatedKill
            self.stop.on_signal()


def test_resumed_run_logs_the_rows_of_an_unbroken_run(tmp_path):
    settings = dict(log_every=5, validate_every=8, save_every=2)
    create_learner(tmp_path / "unbroken", **settings).fit_steps(16)
    run = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        create_learner(run, **settings).fit_steps(16, cbs=[StopAt(3, kill=False)])
    for kill_step in 7, 8:  # between checkpoints, and between a checkpoint and its validation
        with pytest.raises(SimulatedKill):
            create_learner(run, **settings).fit_steps(16, cbs=[StopAt(kill_step, kill=True)])
    create_learner(run, **settings).fit_steps(12)
    create_learner(run, **settings).fit_steps(16)
    assert get_rows(run, "train") == get_rows(tmp_path / "unbroken", "train")
    assert [row for row in get_rows(run, "valid") if row["step"] != 12] == get_rows(tmp_path / "unbroken", "valid")


def test_training_reports_interrupts_resumption_and_completion(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        create_learner(tmp_path).fit_steps(4, cbs=[StopAt(2, kill=False)])
    assert "Saved at step 2." in caplog.text
    create_learner(tmp_path).fit_steps(4)
    assert f"Resuming {tmp_path} from step 2." in caplog.text and "Nothing to train" not in caplog.text
    create_learner(tmp_path).fit_steps(4)
    assert "Nothing to train: already at step 4" in caplog.text


def test_run_does_not_resume_as_another_system_class(tmp_path):
    class ModifiedSystem(GanSystem):
        pass

    create_learner(tmp_path, ModifiedSystem).fit_steps(1)
    with pytest.raises(vocnb.VocnbError, match="its system class is ModifiedSystem, not GanSystem"):
        create_learner(tmp_path, "gan")
