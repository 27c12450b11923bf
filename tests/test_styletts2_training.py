"""StyleTTS 2's three stages at the tiny size."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import refused
from fastai.callback.core import Callback
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import vocnb
from vocnb.core.devices import autocast, autocast_dtype, plainly
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.infer import extractors
from vocnb.infer.speaker import Speaker
from vocnb.models.styletts2.network import StyleTTS2
from vocnb.systems.styletts2.rehearsal import Rehearsal
from vocnb.systems.styletts2.stages import FineTuning

STAGES = "first", "second", "finetune"
REBUILDING, PREDICTING = {"text_encoder", "acoustic_encoder", "decoder"}, {"bert", "predictor", "prosodic_encoder"}
TUNING = REBUILDING | PREDICTING | {"aligner", "discriminator"}
# The parts that change in each pair of steps.
CHANGES = dict(
    first=[{"aligner"}, REBUILDING, REBUILDING | {"aligner", "discriminator"}],
    second=[
        PREDICTING,
        PREDICTING | {"denoiser", "discriminator"},
        TUNING - {"text_encoder", "aligner"} | {"denoiser", "slm_head"},
    ],
    finetune=[TUNING, TUNING | {"denoiser"}, TUNING | {"denoiser", "slm_head"}],
)


def shortest(root, count):
    corpus = vocnb.Corpus.open(root)
    clips = sorted(corpus.train, key=lambda clip: clip.path.stat().st_size)[: count + 1]
    return replace(corpus, train=clips[:-1], valid=clips[-1:])


@pytest.fixture(scope="module")
def corpus(speech):
    corpus = shortest(speech / "multi", 7)
    assert len(corpus.speakers) > 1
    return corpus


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    "Each stage's run of six steps, from the one before."
    folder, init = tmp_path_factory.mktemp("stages"), {}
    for stage in STAGES:
        init[stage] = folder / STAGES[len(init) - 1] if init else None
        learner(stage, corpus, init, out=folder / stage).fit_steps(6)
    return init | dict(folder=folder)


def learner(stage, corpus, runs, **options):
    options = dict(init=runs.get(stage), device="cpu", precision="fp32") | options
    return vocnb.learner(f"styletts2-{stage}", corpus, "tiny", **options)


def parts(learn):
    modules = dict(learn.model.named_children()) | dict(learn.model.generator.named_children())
    return {
        name: torch.cat([each.detach().flatten() for each in module.parameters()])
        for name, module in modules.items()
        if name != "generator"
    }


def changed(learn, steps):
    before = parts(learn)
    learn.fit_steps(learn.step + steps)
    return {name for name, weights in parts(learn).items() if not torch.equal(weights, before[name])}


class Watch(Callback):
    "Keeps each update's name and gradient norm, and checks that the ranks agree."

    def __init__(self):
        self.norms = []

    def after_step(self):
        self.norms.append((self.update.name, float(self.grad_norm)))

    def after_fit(self):
        sums = self.ranks.gather(
            [float(each.double().sum()) for each in self.model.state_dict().values() if torch.is_tensor(each)]
        )
        assert all(each == sums[0] for each in sums)
        self.count = len(sums)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("batch_size", "precision"), [(1, "fp32"), (2, "fp32"), (3, "bf16")])
def test_which_parts_change_in_each_phase(corpus, runs, stage, batch_size, precision):
    options = dict(batch_size=batch_size, precision=precision, weight_decay=0, sample_clips=0, valid_batches=0)
    learn, dtypes = learner(stage, corpus, runs, cbs=[Watch()], **options), set()
    for layer in learn.model.generator.decoder.trunk.text, learn.model.discriminator.spectra[0][1]:
        layer.register_forward_hook(lambda _, __, y: dtypes.add(autocast_dtype(y.device)) if y.requires_grad else None)
    assert [changed(learn, 2) for _ in range(3)] == CHANGES[stage]
    assert dtypes == {dict(fp32=torch.float32, bf16=torch.bfloat16)[precision]}
    assert all(0 < norm < torch.inf for _, norm in learn.watch.norms)
    adversarial = [name for name, _ in learn.watch.norms if name.startswith("slm")]
    assert adversarial == ([] if stage == "first" else ["slm", "slm", "slm_head"])


@pytest.mark.parametrize(
    "stage", [*(pytest.param(each, marks=pytest.mark.long) for each in ("first", "second")), "finetune"]
)
def test_two_ranks_in_bf16(corpus, runs, stage):
    learn = learner(stage, corpus, runs, batch_size=3, devices=2, precision="bf16", cbs=[Watch()])
    assert changed(learn, 6) == set().union(*CHANGES[stage]) and learn.watch.count == 2


@pytest.mark.parametrize("stage", STAGES)
def test_resuming_is_exact(corpus, runs, stage, tmp_path):
    for steps in 1, 3, 5, 6:
        learner(stage, corpus, runs, out=tmp_path).fit_steps(steps)
    ours, theirs = (
        torch.load(folder / "checkpoints/step-00000006.pt") for folder in (tmp_path, runs["folder"] / stage)
    )
    assert_close((ours["system"], ours["callbacks"]), (theirs["system"], theirs["callbacks"]), atol=0, rtol=0)
    assert vocnb.learner(f"styletts2-{stage}", corpus, out=tmp_path).step == 6


def test_what_a_stage_hands_on(corpus, runs, cli, tmp_path):
    first, second = (vocnb.load(runs["folder"] / stage, "cpu") for stage in STAGES[:2])
    system = learner("second", corpus, runs).model
    assert_close(system.generator.prosodic_encoder.state_dict(), first.network.acoustic_encoder.state_dict())
    kept = torch.load(runs["second"] / "checkpoints/step-00000006.pt")["system"]
    assert_close(system.aligner.input.weight, kept["aligner.input.weight"])
    refused(cli("say", "Hi.", "--model", runs["second"], "--out", tmp_path / "a.wav"), "only its first stage")

    assert second.network.config.diffusion.multispeaker and second.network.denoiser.sigma_data != 0.2
    assert second.say("Hi.", corpus.train[0].path).seconds > 0
    assert list((runs["finetune"] / "samples").glob("0-step-*.wav"))
    # A model directory outside its run has no aligner, so the model aligns the corpus itself.
    learn = learner("finetune", corpus, {}, init=shutil.copytree(runs["finetune"] / "model", tmp_path / "model"))
    assert changed(learn, 1) == TUNING - {"aligner"}
    assert all(clip.durations.sum() == clip.length and clip.durations.min() > 0 for clip in learn.dls.train.dataset)


@pytest.fixture(scope="module")
def demo():
    return shortest(DEMO_CORPUS, 3)


def tuner(corpus, **options):
    return learner(
        "finetune", corpus, {}, **dict(aligner_steps=0, diffusion_start=0, sample_clips=0, valid_batches=0) | options
    )


def test_the_second_stage_reads_text_as_the_first_did(demo, tmp_path, caplog):
    (lexicon := tmp_path / "lexicon.yml").write_text("zorp: cat")
    learner("first", demo, {}, out=tmp_path / "1", lexicon=str(lexicon), sample_clips=0).fit_steps(1)
    for _ in range(2):  # the second time resumes
        learn = learner("second", demo, {}, init=tmp_path / "1", out=tmp_path / "2", sample_clips=0)
        learn.fit_steps(1)
        learner("second", demo, {}, init=tmp_path / "1", out=tmp_path / "3", partial=True, sample_clips=0).fit_steps(1)
    assert learn.settings.texts.lexicon == str(lexicon) and "PL-BERT starts from random" in caplog.text
    model_copy = shutil.copytree(tmp_path / "2/model", tmp_path / "copy")
    assert learner("first", demo, {}, init=model_copy).settings.helpers.alignment == "new"

    weights = load_file(file := tmp_path / "1/model/model.safetensors")
    for renamed in "decoder.output.bias", "predictor.duration.bias":  # a part that is taken, and one that is not
        save_file({name + "s" * (name == renamed): each for name, each in weights.items()}, file)
        with pytest.raises(vocnb.VocnbError, match=r"bias' is missing.*biass' is not expected"):
            learner("second", demo, {}, init=tmp_path / "1/model")


def test_float16_trains_every_part_and_the_saved_model_speaks_the_same(demo, tmp_path):
    learn = tuner(demo, joint_start=0, precision="fp16", out=tmp_path, batch_size=1)
    learn.mixed_precision._scaler = lambda name, own=learn.mixed_precision.scalers: own.setdefault(
        name, torch.GradScaler("cpu", 1.0)
    )
    assert changed(learn, 2) == CHANGES["finetune"][2]
    assert_close(vocnb.load(tmp_path, "cpu").say("Hi.").samples, learn.vocoder().say("Hi.").samples)


def test_a_late_phase_is_named_and_can_be_tried_first(demo, caplog):
    learn = tuner(demo, joint_start=99, cbs=[Watch()])
    assert "joint_start falls on step 99" in caplog.text
    assert 0.1 < learn.dry_run() < 12 and any("slm" in name for name, _ in learn.watch.norms)


def gradients(corpus, **options):
    class Keep(Callback):
        def before_step(self):
            kept.append(torch.cat([each.grad.flatten() for each in self.trainable]))

    kept = []
    tuner(corpus, joint_start=0, algorithm="sgd", cbs=[Keep()], **options).fit_steps(1)
    return kept


def test_recomputing_changes_no_gradient(demo):
    assert_close(gradients(demo, recompute=True), gradients(demo, recompute=False))


def test_padding_changes_no_loss(demo):
    learn = tuner(demo, batch_size=3, multispeaker=True)
    system, names = (
        learn.model.eval(),
        ("F0", "norm", "dur", "ce", "sty", "diff", "s2s", "mono", "ctc", "guide", "slm"),
    )

    def losses(*share):
        rehearsal = Rehearsal(system, system.generator, learn.dls.train.batch(0, *share), system.phase_at(0))
        return torch.stack([rehearsal.loss(name) for name in names])

    assert learn.dls.train.batch(0).lengths is not None
    assert_close(losses(), sum(losses(row, 3) for row in range(3)) / 3, atol=0, rtol=2e-3)


def test_the_published_faults(demo, tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, conv_dim=[8] * 7)
    transformers.WavLMModel(transformers.WavLMConfig(**sizes, num_conv_pos_embedding_groups=2)).save_pretrained(
        tmp_path
    )
    learn, calls = tuner(demo, extractor=str(tmp_path), schedule="constant", ft_betas=(0.0, 0.9)), []
    network = learn.model.generator
    network.decoder.register_forward_hook(lambda *_: calls.append(1))
    left, mixer = network.acoustic_encoder.final.left.clone(), network.decoder.source.mixer.weight.clone()
    learn.fit_steps(1)
    assert len(calls) == 1 and not torch.equal(left, network.acoustic_encoder.final.left)
    assert (mixer - network.decoder.source.mixer.weight).abs().min() > 1e-5
    assert all(each.grad is None for each in extractors._whole(str(tmp_path), learn.device, torch.float32).parameters())
    stated = {
        part: (own[0].param_groups[0]["lr"], own[0].param_groups[0]["betas"]) for part, own in learn.optimizers.items()
    }
    assert stated["generator.decoder"] == (learn.settings.ft_lr, (0.0, 0.9))
    assert stated["generator.bert"] == (learn.settings.bert_lr, (0.9, 0.99))

    learn = tuner(demo, tune_in_eval=True, judge_first=True, cbs=[Watch()])
    left = learn.model.generator.acoustic_encoder.final.left.clone()
    learn.fit_steps(1)
    assert torch.equal(left, learn.model.generator.acoustic_encoder.final.left)
    assert [name for name, _ in learn.watch.norms] == ["discriminator", "generator"]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_decoder_trains_in_bf16(demo, monkeypatch, as_on_a_gpu):
    network, made = tuner(demo).model.generator.eval(), []
    decoder, text = network.decoder, torch.randn(2, 4, network.config.hidden_dim)
    given = text, 200 * torch.rand(2, 8), *torch.randn(2, 2, 8), decoder.excitation(torch.randn(2, 2400) / 10)
    if as_on_a_gpu:
        monkeypatch.setattr("vocnb.models.styletts2.decoder._exactly", nullcontext)
    for dtype in torch.float32, torch.bfloat16:
        with autocast(text.device, dtype), plainly() if as_on_a_gpu else nullcontext():
            loss = decoder(*given).square().mean()
        made.append(torch.autograd.grad(loss, decoder.output.weight)[0])
    assert 0 < (made[0] - made[1]).norm() < 0.1 * made[0].norm()


def test_fitting_voices(demo, tmp_path, monkeypatch):
    tiny = FineTuning.presets["tiny"]
    config = replace(
        tiny.model, style_channels=0, voices=("a", "b"), diffusion=replace(tiny.model.diffusion, num_layers=0)
    )
    network = StyleTTS2(config, tiny.features).eval()
    network.voices.normal_()
    start = Speaker(network).save(tmp_path / "start")
    corpus = replace(
        demo, train=[replace(clip, speaker=name) for clip, name in zip(demo.train, ("b", "x, y", "b"), strict=True)]
    )
    learn, unbroken = (
        tuner(corpus, init=start, out=tmp_path / name, batch_size=3, joint_start=3) for name in ("run", "unbroken")
    )
    assert_close(learn.vocoder().network.voices, network.voices[[0, 1, 0]])
    assert changed(learn, 2) == {"voice"}
    model = vocnb.load(tmp_path / "run", "cpu")
    moved = model.network.voices - network.voices[[0, 1, 0]]
    assert model.voices == ("own", "b", "x__y") and moved[1:].abs().min() > 0 and moved.std(1).max() < 1e-5

    shutil.rmtree(start)
    monkeypatch.setenv("VOCNB_CACHE", str(tmp_path / "empty"))
    learn = vocnb.learner("styletts2-finetune", corpus, out=tmp_path / "run", device="cpu", precision="fp32")
    assert changed(learn, 2) == {"voice", "text_encoder", "bert", "predictor", "decoder", "discriminator", "slm_head"}
    monkeypatch.undo()
    unbroken.fit_steps(4)
    assert_close(parts(learn), parts(unbroken), atol=0, rtol=0)


def test_unusable_clips_are_named_before_the_first_step(cli, tmp_path, caplog):
    speech, lines = example_speech(1), []
    cases = {
        **{f"good{n}": (1, "hˈaɪ", None) for n in range(7)},
        "sixty-frames": (0.75, "hˈaɪ", None),
        "short": (0.1, "hˈaɪ", "too short"),
        "long": (31, "hˈaɪ", "raise max_seconds"),
        "wordy": (20, "hˈaɪ " * 110, "the model reads 510"),
        "hasty": (1, "hˈaɪ " * 20, "too fast"),
        "digit": (1, "hˈaɪ 4", "no phoneme '4'"),
        "mute": (1, "", "no transcript"),
    }
    for name, (seconds, text, _) in cases.items():
        vocnb.Audio(speech.samples.repeat(31)[: int(seconds * speech.rate)], speech.rate).save(
            tmp_path / f"wavs/{name}.wav"
        )
        lines.append(f"{name}.wav|{text}\n")
    # The validation clip must not be a copy of the others.
    vocnb.Audio(speech.samples.flip(0), speech.rate).save(tmp_path / "wavs/good0.wav")
    (listed := tmp_path / "train_list.txt").write_text("".join(lines[1:]), "utf-8")
    (tmp_path / "val_list.txt").write_text(lines[0], "utf-8")
    learn = tuner(listed, root_path=str(tmp_path / "wavs"), batch_size=7)
    assert [clip.clip.name for clip in learn.dls.valid.dataset] == ["good0.wav"] and len(learn.dls.train.dataset) == 7
    for name, (_, _, cause) in cases.items():
        said = [line for line in caplog.text.splitlines() if f"{name}.wav:" in line]
        assert [cause in line for line in said] == [True] * bool(cause), name
    assert changed(learn, 1) and "6 of 14 clips are left out" in caplog.text
    assert "In all, the transcripts have '4'" in caplog.text
    for number, entry in enumerate(['"4": /fˈɔːɹ/', '"4": ""']):  # mapped, and dropped
        (lexicon := tmp_path / f"{number}.yml").write_text(entry, "utf-8")
        assert len(tuner(listed, root_path=str(tmp_path / "wavs"), lexicon=str(lexicon)).dls.train.dataset) == 8
    added = tuner(listed, root_path=str(tmp_path / "wavs"), batch_size=8, symbols=learn.settings.model.symbols + "4")
    assert len(added.dls.train.dataset) == 8 and "text_encoder" in changed(added, 1)

    command = "train", "styletts2-first", listed, "--preset", "tiny", "--out", tmp_path / "run", "--set"
    status, _, errors = cli(*command, f"root_path={tmp_path / 'wavs'}", "min_seconds=5")
    assert status == 1 and "good3.wav: lasts 1.0" in errors and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("stage", "options", "cause"),
    [
        ("second", ["--set", "from_scratch=false"], "Give --init"),
        ("first", ["--set", "frozen=decodr"], "Did you mean 'decoder'"),
        ("first", ["--set", "ASR_path=absent.pth"], "ASR_path=none"),
        ("first", ["--set", "val_data=absent.txt"], "val_data=none"),
        ("first", ["--set", "pretrained_model=a.pth", "from_scratch=false", "frozen="], "Give it as --init"),
        ("first", ["--set", "alignment=synthesis"], "already speaks"),
        ("first", ["--set", "style_channels=0"], "use styletts2-finetune"),
        ("second", ["--set", "OOD_data=absent.txt"], "absent.txt"),
    ],
)
def test_mistakes(cli, tmp_path, stage, options, cause):
    refused(
        cli("train", f"styletts2-{stage}", DEMO_CORPUS, "--preset", "tiny", "--out", tmp_path / "run", *options), cause
    )
    assert not (tmp_path / "run").exists()
