"""Real processes, real signals."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from conftest import TESTS, refused, start
from kills import STEPS
from torch.testing import assert_close

import vocnb
from vocnb.core import files
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.train.run import Run


def train(out, *options, steps=STEPS):
    fixed = "--preset", "tiny", "--device", "cpu", "--set", "validate_every=40"
    return start("vocnb", "train", "fregrad", DEMO_CORPUS, *fixed, "--out", out, "--steps", steps, *options)


def finish(process, status=0):
    errors = process.communicate(timeout=180)[1]
    assert process.returncode == status and "Traceback" not in errors, errors
    return errors


def newest(out):
    return max(Run(out).checkpoints(), default=0)


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.002)


def assert_same_run(ours, theirs):
    assert (ours / "model/model.safetensors").read_bytes() == (theirs / "model/model.safetensors").read_bytes()
    assert_close(*(files.read_checkpoint(Run(out).checkpoints()[STEPS]) for out in (ours, theirs)), atol=0, rtol=0)
    rows = [json.loads(line) for line in (ours / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(5, STEPS + 1, 5))
    assert not list(ours.rglob(files.PARTIAL))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_fifty_kills_resume_to_the_same_bits(tmp_path):
    done = subprocess.run([sys.executable, TESTS / "kills.py", tmp_path], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    inside = [int(count) for count in re.findall(r"inside (\d+)", done.stdout)]
    print("Kills that fell inside a write, with one rank and two:", inside)
    assert sum(inside) > 0
    for ranks in "12":
        assert_same_run(tmp_path / ranks / "killed", tmp_path / ranks / "unbroken")


def test_a_second_process_is_refused_and_a_worker_stops_with_the_first(cli, tmp_path):
    process = train(tmp_path, "--devices", 2, "--save-every", 1, steps=10**6)
    wait_until(lambda: newest(tmp_path), process)
    refused(cli("train", "fregrad", DEMO_CORPUS, "--out", tmp_path, "--steps", 10**6), "another process is training")
    process.kill()
    assert "rank 1 stops" in finish(process, -signal.SIGKILL)  # stderr closes only when the other rank has gone too


def test_death_at_every_write_of_a_run(tmp_path, monkeypatch):
    class Death(BaseException):
        pass

    def fit(out, dying_at=None):
        def replace(source, target):
            writes.append(target)
            if len(writes) == dying_at:
                raise Death
            real(source, target)

        writes, real = [], os.replace
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            options = dict(device="cpu", save_every=2, keep_checkpoints=1, sample_clips=0)
            vocnb.learner("fregrad", DEMO_CORPUS, "tiny", out, **options).fit_steps(4)
        return len(writes)

    fit(tmp_path / "fills-the-cache")
    count = fit(tmp_path / "unbroken")
    assert count >= 8
    for number in range(1, count + 1):
        with pytest.raises(Death):
            fit(tmp_path / str(number), dying_at=number)
        fit(tmp_path / str(number))
        assert_close(
            *(vocnb.load(tmp_path / name).network.state_dict() for name in (str(number), "unbroken")), atol=0, rtol=0
        )


@pytest.mark.parametrize(("devices", "number"), [(1, signal.SIGINT), (2, signal.SIGINT), (1, signal.SIGTERM)])
def test_an_interrupt_saves_first(tmp_path, devices, number):
    process, log = train(tmp_path, "--devices", devices, "--save-every", 10**6, steps=10**6), tmp_path / "metrics.jsonl"
    wait_until(lambda: log.exists() and log.stat().st_size, process)
    os.killpg(process.pid, number)
    errors = finish(process, 130)
    assert newest(tmp_path) >= 5 and f"Saved at step {newest(tmp_path)}." in errors
    resumed = vocnb.learner("fregrad", DEMO_CORPUS, out=tmp_path, device="cpu")
    assert_close(vocnb.load(tmp_path, "cpu").network.state_dict(), resumed.ema.state_dict(), atol=0, rtol=0)
