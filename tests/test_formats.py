"""What users have stored keeps opening. The `format-1*/` folders must never be regenerated."""

import shutil

from conftest import TESTS
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS


def test_a_format_1_model_sounds_as_it_did():
    then = load_file(TESTS / "format-1/sound.safetensors")
    model = vocnb.load(TESTS / "format-1/model", "cpu")
    assert_close(model.vocode(then["mel"], steps=6).samples, then["audio"], atol=1e-4, rtol=0)


def test_a_format_1_run_resumes(tmp_path):
    run = shutil.copytree(TESTS / "format-1", tmp_path / "run")
    learn = vocnb.learner("fregrad", DEMO_CORPUS, out=run, device="cpu")
    assert_close(learn.ema.state_dict(), load_file(run / "model/model.safetensors"))
    learn.fit_steps(6)
    assert [row["step"] for row in learn.history if row["split"] == "valid"] == [4, 6]
    assert {int(state["step"]) for state in learn.optimizers["denoiser"][0].state.values()} == {6}


def test_format_1_wavenets_open_and_resume(tmp_path):
    stored = shutil.copytree(TESTS / "format-1-wavenets", tmp_path / "stored")
    then = load_file(stored / "sound.safetensors")
    audio = vocnb.Audio(then["audio"], 22050)
    assert_close(vocnb.load(stored / "student", "cpu").resynthesize(audio).samples, then["student"], atol=1e-4, rtol=0)
    for name in ("student/teacher", "ae-wavenet"):  # by likelihood, since sampling amplifies a machine's rounding
        assert (vocnb.load(stored / name, "cpu").log_likelihood(audio) - then[name]).abs().mean() < 1e-3

    learn = vocnb.learner("student", DEMO_CORPUS, out=stored / "student", device="cpu")
    assert_close(learn.ema.state_dict(), load_file(stored / "student/model/model.safetensors"))
    learn.fit_steps(6)
    assert [row["step"] for row in learn.history if row["split"] == "valid"] == [4, 6]


def test_format_1_gans_open_and_resume(tmp_path):
    stored = shutil.copytree(TESTS / "format-1-gans", tmp_path / "stored")
    then = load_file(stored / "sound.safetensors")
    audio, converter = vocnb.Audio(then["audio"], 22050), vocnb.load(stored / "vec2wav", "cpu")
    for name in ("istft", "bigvgan"):
        assert_close(vocnb.load(stored / name, "cpu").resynthesize(audio).samples, then[name], atol=1e-4, rtol=0)
    assert_close(
        (converter.tokens(audio), converter.prompt(audio)), (then["tokens"], then["prompt"]), atol=0.01, rtol=0
    )
    assert_close(converter.vocode(then["tokens"], then["prompt"]).samples, then["vec2wav"], atol=1e-4, rtol=0)

    learn = vocnb.learner("vec2wav", DEMO_CORPUS, out=stored / "vec2wav", device="cpu")
    assert_close(learn.ema.state_dict(), load_file(stored / "vec2wav/model/model.safetensors"))
    learn.fit_steps(6)
    assert {int(state["step"]) for state in learn.optimizers["discriminator"][0].state.values()} == {4}


def test_a_format_1_styletts2_speaks_as_it_did():
    then = load_file(TESTS / "format-1-styletts2/sound.safetensors")
    model = vocnb.load(TESTS / "format-1-styletts2/model", "cpu")
    now = model.say("hˈaɪ", phonemes=True, pitch=0 * then["energy"])
    assert_close((now.durations, now.energy), (then["durations"], then["energy"]), atol=1e-4, rtol=0)
    assert (now.samples - then["audio"]).norm() < 0.05 * then[
        "audio"
    ].norm()  # rounding may flip an angle of the source


def test_a_format_1_styletts2_run_resumes(tmp_path):
    stored = shutil.copytree(TESTS / "format-1-styletts2-run", tmp_path / "stored")
    learn = vocnb.learner("styletts2-finetune", DEMO_CORPUS, out=stored, device="cpu")
    assert_close(learn.ema.state_dict(), load_file(stored / "model/model.safetensors"))
    learn.fit_steps(6)
    assert {int(state["step"]) for state in learn.optimizers["discriminator"][0].state.values()} == {5}
    assert vocnb.load(stored, "cpu").say("Hi.").seconds > 0
