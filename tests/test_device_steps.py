"""A step on torch's meta device, which has no values: reading one, or mixing in a CPU tensor, is an error there.

So a step that runs makes a GPU wait for nothing, and takes the paths that a GPU takes.
"""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from conftest import TESTS
from torch.utils._python_dispatch import TorchDispatchMode

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.losses import prosody
from vocnb.systems.styletts2 import opponents, rehearsal

META = torch.device("meta")
CASES = dict(
    fregrad=dict(stft_weight=0.1),
    wavenet={},
    ae_wavenet={},
    student=dict(teacher=TESTS / "format-1-wavenets/student/teacher"),
    gan=dict(generator="bigvgan", discriminator_start=0),
    vec2wav=dict(discriminator_start=0),
    styletts2_first={},
    styletts2_second=dict(from_scratch=True),
    styletts2_finetune=dict(from_scratch=True),
)


class NoBlockingCopies(TorchDispatchMode):
    "Torch waits for a GPU after each copy to it, unless it is told not to."

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, kwargs = func(*args, **kwargs or {}), kwargs or {}
        if func is torch.ops.aten._to_copy.default:
            assert not (args[0].is_cpu and result.is_meta) or kwargs.get("non_blocking")
        return result


def without_alignment(monkeypatch):
    "Stand-ins for what does read back, the hard and the soft alignment; and for CTC, which the meta device lacks."

    def ctc_loss(scores, ids, frames, tokens, **_):
        assert frames.is_cpu and tokens.is_cpu
        return scores.sum()

    for module in rehearsal, prosody:
        monkeypatch.setattr(module, "monotonic_durations", lambda scores, *_: scores[..., 0].long())
    monkeypatch.setattr(opponents, "soft_alignment", lambda x, *_: (x[..., :1].expand(-1, -1, 60), [60] * len(x)))
    monkeypatch.setattr(torch.nn.functional, "ctc_loss", ctc_loss)


@pytest.mark.parametrize("name", CASES)
def test_a_step_waits_for_nothing(name, monkeypatch):
    learn = vocnb.learner(name.replace("_", "-"), DEMO_CORPUS, "tiny", device="cpu", **CASES[name])
    system, batch = learn.model.to(META).train(), learn.dls.one_batch().to(META)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    without_alignment(monkeypatch)
    for step, watch in (100, nullcontext()), (101, NoBlockingCopies()):  # the first puts windows and filters there
        with watch:
            for update in system.updates(batch, step):
                parts = map(system.get_submodule, update.parts)
                weights = [each for part in parts for each in part.parameters() if each.requires_grad]
                sum(update.losses.values()).backward(inputs=weights, retain_graph=True)
                assert any(each.grad is not None and each.grad.is_meta for each in weights)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from vocnb.layers.gpu_kernel import _adain, _gate, _snake

for kind in "*fp32", "*bf16":
    for kernel, kinds, constants in [
        *((_gate, [kind] * 4 + ["i32"] * 3, dict(back=back, BLOCK=1024)) for back in (False, True)),
        (_snake, [kind, *["*fp32"] * 4, kind, "i32", "i32"], dict(LOGSCALE=True, STRETCH=32, BLOCK=128)),
        (_adain, ["*fp32"] * 3 + [kind, "*fp32", "*fp32", "i32", "i32", "fp32"], dict(BLOCK=1024)),
    ]:
        signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * 3))
        assert triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_the_gpu_kernels_compile_for_an_h100(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | dict(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    done = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
