import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from vocnb.cli import main
from vocnb.core.devices import tf32
from vocnb.dsp.examples import DEMO_CORPUS

# Workers share the cores, so each has one thread, and any others must sleep. They are started after this is set.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

TESTS = Path(__file__).parent
REFERENCE = Path(os.environ.get("VOCNB_REFERENCE") or TESTS / "reference")
BIN = Path(sys.executable).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # of the networks in the reference cases


@pytest.fixture(autouse=True)
def true_float32():
    with tf32(torch.device(DEVICE), False):
        yield


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOCNB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def hears_ctrl_c():
    "A shell starts a background job with the signal ignored."
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def speech():
    if not os.environ.get("VOCNB_SPEECH"):
        pytest.skip("needs real speech: set VOCNB_SPEECH to a folder with lj/ and multi/")
    return Path(os.environ["VOCNB_SPEECH"])


@pytest.fixture
def cli(capsys):
    "Runs a command in this process, and returns its status, stdout and stderr."

    def run(*argv):
        capsys.readouterr()
        return main([str(arg) for arg in argv]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, own_cache):
    "A finished run. Tests must not change it."
    out = tmp_path_factory.mktemp("tiny") / "run"
    assert main(["train", "fregrad", str(DEMO_CORPUS), "--preset", "tiny", "--out", str(out)]) == 0
    return out


def start(program, *argv, **options):
    "Starts an installed program in a process group of its own."
    command = [BIN / program, *map(str, argv)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)


def close(ours, theirs, atol=1e-4):
    assert_close(ours, theirs, atol=atol, rtol=1e-4, check_device=False)


def on_device(tensors):
    return {name: each.to(DEVICE) for name, each in tensors.items()}


def refused(result, *phrases):
    status, _, errors = result
    assert status == 1 and len(errors.splitlines()) <= 2, errors
    for phrase in phrases:
        assert str(phrase) in errors


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
