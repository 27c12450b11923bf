"""Every notebook is a test. nbdev prints no counts and passes when nothing matches, so pytest runs each one."""

import json
import multiprocessing
import os
import re
import subprocess
import sys

import pytest
import torch
from conftest import BIN, TESTS

ROOT = TESTS.parent
NOTEBOOKS = sorted(path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


# Importing takes longer than most notebooks do, so each runs in a fork of one process that has done that.
FORKS = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
IMPORTS = "nbdev.test torch torchaudio torch._dynamo numba scipy.signal pandas matplotlib.figure hypothesis"
FORKS.set_forkserver_preload([*IMPORTS.split(), "fastai.learner", "conftest"])


def run(notebook, log, environment):
    from nbdev.test import test_nb

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(environment)
    if re.search("kernel|simd|panels|lanes", notebook.name):  # these share their work among threads
        torch.set_num_threads(2)
    sys.exit(not test_nb(notebook, force_flags=["slow"], basepath=ROOT)[0])


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: str(path.relative_to(ROOT / "nbs")))
def test_notebook(notebook, tmp_path):
    # Triton chooses its interpreter as it is imported, which the forks have already done.
    context = multiprocessing.get_context("spawn") if "TRITON_INTERPRET" in notebook.read_text("utf-8") else FORKS
    process = context.Process(target=run, args=(notebook, tmp_path / "log", dict(os.environ)))
    process.start()
    process.join()
    assert process.exitcode == 0, (tmp_path / "log").read_text("utf-8")


def test_a_failing_notebook_fails(tmp_path):
    broken = json.loads(NOTEBOOKS[0].read_text("utf-8"))
    cell = dict(cell_type="code", id="a", source="#| slow\n1 / 0", metadata={}, outputs=[], execution_count=None)
    (tmp_path / "a.ipynb").write_text(json.dumps(broken | dict(cells=[cell])))
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        test_notebook(tmp_path / "a.ipynb", tmp_path)


def test_nbdev_test_runs_a_notebook():
    done = subprocess.run([BIN / "nbdev_test", "nbs/01_core/seeds.ipynb"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "Success." in done.stdout, done.stdout + done.stderr


def test_every_module_comes_from_a_notebook():
    named = {name for path in NOTEBOOKS for name in re.findall(r"#\| default_exp ([\w.]+)", path.read_text("utf-8"))}
    modules = {
        ".".join(path.relative_to(ROOT / "vocnb").with_suffix("").parts)
        for path in (ROOT / "vocnb").rglob("*.py")
        if path.stat().st_size and path.name != "_modidx.py"
    }
    assert modules == named


def test_readme_is_the_index_notebook():
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    for cell in json.loads((ROOT / "nbs/index.ipynb").read_text("utf-8"))["cells"]:
        for command in re.findall(r"```\w+\n(.*?)```", "".join(cell["source"]), re.S):
            assert " ".join(command.split()) in readme, "run nbdev-readme"
