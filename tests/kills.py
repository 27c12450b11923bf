"""Kills training at random moments, for `test_resume.py`. Each start is a fork, which spares it the imports."""

import os
import random
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.distributed as dist

from vocnb.cli import main
from vocnb.core.files import PARTIAL
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.train.run import Run

STEPS = 200


def command(out, steps):
    fixed = "--preset tiny --device cpu --save-every 1 --set validate_every=20 sample_clips=0 valid_batches=1"
    return ["train", "fregrad", str(DEMO_CORPUS), *fixed.split(), "--out", str(out), "--steps", str(steps)]


def start(out, ranks, store):
    "Each rank's process id, and the pipe of its stderr."
    started = []
    for rank in range(ranks):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            os.dup2(writer, 2)
            signal.alarm(120)
            if ranks > 1:
                dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
            os._exit(main(command(out, STEPS)))
        os.close(writer)
        started.append((pid, reader))
    return started


def finish(started):
    with ExitStack() as files:
        errors = [files.enter_context(open(reader)).read() for _, reader in started]
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid, _ in started], "".join(errors)


def survive(folder, ranks, kills):
    "Leaves the runs `unbroken` and `killed` in `folder`. Returns how many kills fell inside a write."
    out, moments, inside = folder / "killed", random.Random(ranks), 0
    assert not any((ended := finish(start(folder / "unbroken", ranks, f"{folder}/store")))[0]), ended
    for number in range(kills):
        reached, started = max(Run(out).checkpoints(), default=0), start(out, ranks, f"{folder}/store-{number}")
        deadline = time.monotonic() + 120
        if number % 5 == 4 and ranks == 1:  # while it starts up
            time.sleep(moments.uniform(0, 0.1))
        else:
            while max(Run(out).checkpoints(), default=0) <= reached and time.monotonic() < deadline:
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.02))
            while number % 2 and not any(out.glob(f"*/{PARTIAL}")) and time.monotonic() < deadline:
                pass
        os.kill(moments.choice(started)[0], signal.SIGKILL)
        statuses, errors = finish(started)
        assert sorted(statuses) == [-signal.SIGKILL, 1][:ranks] and "Traceback" not in errors, (statuses, errors)
        assert ranks == 1 or "Another rank has stopped" in errors, errors
        inside += any(out.rglob(PARTIAL))
    assert not any((ended := finish(start(out, ranks, f"{folder}/store-last")))[0]), ended
    return inside


if __name__ == "__main__":
    torch.set_num_threads(1)  # a fork would lose any others
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    assert main(command(Path(sys.argv[1], "warm"), 1)) == 0
    for ranks, kills in (1, 35), (2, 15):
        Path(sys.argv[1], str(ranks)).mkdir()
        print("inside", survive(Path(sys.argv[1], str(ranks)), ranks, kills), flush=True)
