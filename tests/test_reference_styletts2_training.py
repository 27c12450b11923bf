"""StyleTTS 2's training against the original's stored outputs. See `test_reference.py`."""

import json
import shutil

import pytest
import torch
from conftest import DEVICE, REFERENCE
from reference.make_weights import build
from safetensors.torch import load_file
from test_reference_styletts2 import close, near
from torch.testing import assert_close

import vocnb
from vocnb.core.typed import read_settings
from vocnb.data.readings import ReadingBatch
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.layers.alignment import monotonic_durations, path_of, soft_alignment
from vocnb.losses.adversarial import relativistic_loss
from vocnb.models.gan.discriminators import Verdicts
from vocnb.systems.styletts2.opponents import fooling, free_speech, judging, main_updates, slm_updates
from vocnb.systems.styletts2.rehearsal import Rehearsal, log_energy

CASES = sorted(file.parent for file in REFERENCE.glob("*/asr.yml"))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case.name)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def files(case, tmp_path_factory):
    "A folder like the original's, with every file that its YAML names, and a list of one clip."
    folder = tmp_path_factory.mktemp("original")
    names = {"": "checkpoint.pth", "-asr": "asr.pth", "-jdc": "jdc.t7", "-plbert": "plbert/step_7.t7"}
    for keys, name in (names | {"-wavlm": "wavlm/pytorch_model.bin"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save(build(json.loads((case / f"keys{keys}.json").read_text())), folder / name)
    for source, name in {
        "config.yml": "config.yml",
        "plbert.yml": "plbert/config.yml",
        "wavlm.json": "wavlm/config.json",
    }.items():
        shutil.copy(case / source, folder / name)
    (folder / "Data").mkdir()
    for name, source in {"a.wav": "demo-001.ogg", "b.wav": "demo-002.ogg"}.items():
        vocnb.Audio(vocnb.load_audio(DEMO_CORPUS / "wavs" / source).samples[:22050], 22050).save(folder / "Data" / name)
    for name, line in dict(train_list="a.wav|hˈaɪ|0", val_list="b.wav|hˈaɪ|0", OOD_texts="hˈaɪ " * 12).items():
        (folder / f"Data/{name}.txt").write_text(line, "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def system(files):
    options = dict(init="checkpoint.pth", device=DEVICE, embedding_mask_proba=0)
    system = vocnb.learner("styletts2-finetune", "Data/train_list.txt", "config.yml", **options).model.eval()
    system.training = True  # the training step's choices, with no dropout
    return system


@pytest.fixture
def io(case):
    return load_file(case / "io.safetensors", DEVICE)


def rehearsal_of(system, io, **choices):
    "The case's batch, with its random choices in place of ours."
    sigma, sampler = io["step.edm_sigma"], torch.cat([io["step.sample_noise"][None], io["step.sample_step_noise"]])
    noise = dict(sigma=sigma.log() + 3, edm=io["step.edm_noise"][:, 0], sample=sampler[:, :, 0].transpose(0, 1))
    choices |= dict(soft=int(io["step.uses_soft_alignment"]), sample=len(sampler) - 3)
    starts = {"free start": io["slmadv.crop_starts"], "real start": io["slmadv.real_starts"]}

    class Chosen(ReadingBatch):
        def choice(self, count, purpose):
            return choices.get(purpose.replace(" ", "_"), 0)

        def randn(self, *shape, purpose):
            return noise.get(purpose, torch.zeros(len(self), *shape, device=DEVICE))

        def randint(self, count, purpose):
            return starts.get(purpose, torch.zeros(len(self), device=DEVICE).long())

    mel, tokens, crop = (
        system.settings.features(io["batch.wave"])[..., :-1],
        io["batch.tokens"],
        io["step.f0"].shape[1] // 2,
    )
    rows, frames, pitch = len(mel), mel.shape[2] // 2, torch.zeros_like(mel[:, 0])
    for row, start, own in zip(pitch, io["step.crop_starts"], io["step.f0_target"], strict=True):
        row[2 * start :][: 2 * crop] = own
    given = None, tokens, None, pitch, None, torch.zeros(rows).long(), io["batch.ref_mel"], None, tokens, None
    batch = Chosen(
        io["batch.wave"],
        mel,
        torch.full([rows], frames),
        [""] * rows,
        [0] * rows,
        *given,
        frames,
        crop,
        io["step.crop_starts"],
        0,
    )
    rehearsal = Rehearsal(system, system.generator, batch.to(DEVICE), system.phase_at(10**9))
    system._estimate_sigma_data(rehearsal, system.settings.phases.diffusion_start)
    return rehearsal


def test_the_yaml_is_followed(system, case):
    stated, settings = read_settings(case / "config.yml"), system.settings
    assert settings.training.segment_frames == stated["max_len"] and settings.run.steps == stated["epochs"]
    assert (settings.phases.diffusion_start, settings.phases.joint_start) == (10, 30)  # an epoch is one step
    assert vars(settings.slmadv) == stated["slmadv_params"]
    assert (settings.helpers.alignment, settings.helpers.pitch) == ("trained", "jdc")


def test_features_and_aligner(system, io):
    close(system.settings.features(io["batch.wave"]), io["features.mel"])
    mel, tokens = io["features.mel"][..., :-1], io["batch.tokens"]
    close(log_energy(system.settings.features, mel), io["features.log_norm"])
    for ours, name in zip(system.aligner(mel, tokens), ("ctc_logits", "token_logits", "attention"), strict=True):
        close(ours, io[f"aligner.{name}"])
    durations = monotonic_durations(io["aligner.attention"][:, 1:])
    assert durations.tolist() == io["aligner.durations"].tolist()
    assert path_of(durations, mel.shape[2] // 2).tolist() == io["aligner.path"].tolist()

    counts, frames = io["padded.token_lengths"], io["padded.mel_lengths"] // 2
    attention = system.aligner(mel, tokens, frames)[2]
    close(attention[:1], io["padded.attention"][:1])
    close(attention[1:, : counts[1] + 1, : frames[1]], io["alone.attention"])
    path = path_of(monotonic_durations(attention[:, 1:], counts, frames), int(frames[1]))
    assert path[1:, : counts[1]].tolist() == io["alone.path"].tolist()
    assert (
        monotonic_durations(io["padded.attention"][:, 1:], counts, frames).tolist() == io["padded.path"].sum(2).tolist()
    )


def test_the_step(system, io):
    rehearsal = rehearsal_of(system, io)
    close(system.pitch_extractor(rehearsal.crop(rehearsal.batch.mel.mT, 2).mT), io["step.f0_target"])
    ours = {
        "sigma_data": system.generator.denoiser.sigma_data,
        "ref_style": rehearsal.style("reference"),
        "style_target": rehearsal.style("whole"),
        "style_sampled": rehearsal.sampled(rehearsal.meaning, None, "sample"),
        "duration_logits": rehearsal.duration_logits,
        **dict(zip(("f0", "energy"), rehearsal.contours, strict=True)),
        "energy_target": rehearsal.recorded_contours[1],
    }
    for name, value in ours.items():
        close(value, io[f"step.{name}"])
    near(rehearsal.fake.detach(), io["step.wave"])

    generator, discriminator = main_updates(rehearsal)
    losses, weights = dict(generator.losses), vars(system.settings.losses)
    assert_close(sum(losses.values()), io["loss.generator_total"], rtol=1e-3, atol=0)
    assert_close(sum(discriminator.losses.values()), io["loss.discriminator_total"], rtol=1e-3, atol=0)
    losses["gen"] = sum(losses.pop(name) for name in ("adversarial", "feature_matching", "relativistic"))
    assert len(losses) == 11
    for name, loss in losses.items():
        tolerance = 1e-3 if name in ("mel", "gen", "slm") else 1e-4
        assert_close(loss / weights[f"lambda_{name}"], io[f"loss.{name}"], rtol=tolerance, atol=0, msg=name)


def test_discriminators(system, io):
    rehearsal, fake = rehearsal_of(system, io), io["step.wave"][:, 0]
    verdicts = system.discriminator(fake, rehearsal.recorded)
    for family, own in dict(mpd=slice(5), msd=slice(5, None)).items():
        part = Verdicts(*(each[own] for each in verdicts))
        for side in "fake", "real":
            for n, verdict in enumerate(getattr(part, side)):
                scores = verdict[-1].view(len(fake), -1, verdict[-1].shape[2]).mT if family == "mpd" else verdict[-1]
                close(scores, io[f"disc.{side}.{family}{n}"])
                close(
                    torch.stack([each.abs().mean() for each in verdict]), io[f"disc.{side}.{family}{n}.layer_abs_mean"]
                )
        theirs, ours = judging(part), fooling(part)
        losses = dict(disc_lsgan=theirs["real"] + theirs["fake"], disc_tprls=theirs["relativistic"])
        losses |= dict(feature=ours["feature_matching"], gen_lsgan=ours["adversarial"], gen_tprls=ours["relativistic"])
        for name, loss in losses.items():
            # The last bit of a score decides whether the median's own place counts, among half of all the places.
            one_place = 2 / min(each[-1].numel() for each in part.fake) * name.endswith("tprls")
            assert_close(loss, io[f"loss.{family}.{name}"], rtol=1e-4 + one_place, atol=0)
    real, fake = [[io["tprls.real"]]], [[io["tprls.fake"]]]
    close(relativistic_loss(real, fake), io["tprls.disc"])
    close(relativistic_loss(fake, real), io["tprls.gen"])


def test_speech_language_model(system, io):
    rehearsal = rehearsal_of(system, io, own_text=1, own_style=1)
    real, fake = (system.slm_head(rehearsal.states(each)) for each in (rehearsal.recorded, io["step.wave"][:, 0]))
    close(real, io["slm.real_scores"])
    close((1 - real).square().mean() + fake.square().mean(), io["slm.disc_loss"])
    close((1 - fake).square().mean(), io["slm.gen_loss"])

    weights, frames = soft_alignment(io["step.duration_logits"], None, system.settings.slmadv.sig)
    close(weights, io["slmadv.alignment"])
    assert frames == io["slmadv.lengths"].tolist()
    near(free_speech(rehearsal)[0].detach(), io["slmadv.wave"])
    generator, head = slm_updates(rehearsal, system.settings.slmadv.iter - 1)
    for update, name in (generator, "gen"), (head, "disc"):
        assert_close(sum(update.losses.values()), io[f"slmadv.{name}_loss"], rtol=1e-3, atol=0)


def test_the_authors_separate_files(files, io):
    changes = dict(from_scratch=True, lambda_gen=0, trunk_channels=8, channels=16)
    system = vocnb.learner(
        "styletts2-second", "Data/train_list.txt", "config.yml", device=DEVICE, **changes
    ).model.eval()
    mel, tokens = system.settings.features(io["batch.wave"])[..., :-1], io["batch.tokens"]
    close(system.aligner(mel, tokens)[0][:1], io["parts.asr_ctc_logits"])
    close(system.pitch_extractor(mel), io["parts.jdc_f0"])
    close(system.generator.bert(tokens), io["parts.plbert"])


def test_a_checkpoint_that_does_not_fit_the_yaml(files):
    (files / "other.yml").write_text((files / "config.yml").read_text().replace("max_dur: 50", "max_dur: 40"))
    with pytest.raises(vocnb.VocnbError, match=r"other.yml: does not fit .* max_dur is 50, not 40"):
        vocnb.learner("styletts2-finetune", "Data/train_list.txt", "other.yml", init="checkpoint.pth")
