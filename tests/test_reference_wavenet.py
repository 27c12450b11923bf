"""The WaveNets and the student against the originals' stored outputs. See `test_reference.py`."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICE, REFERENCE, close, on_device
from safetensors.torch import load_file
from torch.testing import assert_close

import vocnb
from vocnb.core.files import write_json
from vocnb.core.pickles import read_original
from vocnb.core.typed import read_settings
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.dsp.features import cepstra
from vocnb.infer import original_ae_wavenet, original_wavenet
from vocnb.infer.load import build, import_checkpoint, read_model
from vocnb.infer.sampler import TorchSampler
from vocnb.infer.wavenet import WaveNetVocoder
from vocnb.losses.distillation import masked_mean, regularised_kl
from vocnb.systems.student import StudentSystem


def cases(files):
    return pytest.mark.parametrize("file", sorted(files), ids=lambda file: file.parent.name)


UNSTANDARDIZED = {"standardise": False}  # the reference cases have no meanvar.joblib
TEACHERS = list(REFERENCE.glob("*/teacher.pth"))
WAVENETS = [file for file in REFERENCE.glob("*/checkpoint.pth") if not file.with_name("teacher.pth").exists()]
STUDENTS = [file.with_name("checkpoint.pth") for file in TEACHERS]
DECODERS = list(REFERENCE.glob("*/checkpoint.ckpt"))
wavenets, students, decoders = cases(WAVENETS + TEACHERS), cases(STUDENTS), cases(DECODERS)
samplers = pytest.mark.parametrize(
    "sampler", [lambda network: WaveNetVocoder(network, "fp32").sampler(), TorchSampler], ids=["kernel", "torch"]
)


@pytest.fixture
def io(file):
    return load_file(file.with_name("io.safetensors"))


@pytest.fixture
def imported(file, tmp_path):
    def load(file=file, **changes):
        out = tmp_path / f"model-{len(list(tmp_path.iterdir()))}"
        import_checkpoint(file, out, file.with_name("config.json"), UNSTANDARDIZED | changes)
        return vocnb.load(out, DEVICE).network.requires_grad_(False)

    return load


def full_size(file):
    "The model that the published settings describe, if weights of the published shapes fit it."
    keys = file.with_name("keys-full-teacher.json" if file.stem == "teacher" else "keys-full.json")
    weights = {name: torch.ones(shape) for name, shape in read_settings(keys).items()}
    importer, key = (original_ae_wavenet, "model_state_dict") if file in DECODERS else (original_wavenet, "state_dict")
    config = file.with_name("config-full.json")
    return build(
        importer.convert({key: weights}, [file, config], read_settings(config) | UNSTANDARDIZED), file, "cpu", None
    ).network


def sampled(sampler, condition, noise, given=None, first=None):
    sampler.start(0, first)
    given = noise.new_full([len(noise)], torch.nan) if given is None else given
    pieces = zip(*(each[:, None].split(100) for each in (condition, noise, given)), strict=True)
    return torch.cat([sampler.run([0], *piece)[0] for piece in pieces]).T


@wavenets
def test_features_and_training_pair(file, io, imported):
    network = imported()
    features, codec = network.features, network.codec
    close(features(io["wav"]), io["mel"])
    close(full_size(file).features(io["wav"]), io["mel_full"])
    samples, mel = features.analyse(vocnb.Audio(io["wav"], features.rate))
    close(mel, io["prep_mel"])
    padding = mel.shape[1] * features.hop_length - len(samples)
    target = F.pad(codec.encode(samples), (0, padding), value=codec.silence)
    close(target.to(io["prep_target"].dtype), io["prep_target"])
    if codec.classes:
        bare = replace(codec, gain=1, preemphasis=0)
        close(bare.encode(io["wav"]).long(), io["mulaw_codes"])
        close(bare.decode(torch.arange(float(codec.classes))), io["mulaw_table"])


@wavenets
@pytest.mark.parametrize("form", ["plain", "forward"])
def test_network_and_loss(io, imported, form):
    io = on_device(io)
    network, x = imported(), io["x"].float()
    condition = network.conditioner(io["c"], io.get("g"))
    close(condition[..., : network.features.size].mT, io["c_up"])
    out = network.trunk.head(getattr(network.trunk.stack, form)(network.trunk.embed(x), condition))
    close(out.mT, io["out"])
    lengths = io["lengths"] - 1
    each = masked_mean(network.distribution.nll(out[:, :-1], x[:, 1:]), lengths)
    close((each * lengths).sum() / lengths.sum(), io["loss"])
    if "probe_out" in io:
        close(network.distribution.nll(io["probe_out"].mT, io["probe_x"]), io["probe_nll"], atol=5e-3)
        close(network.distribution.nll(io["probe_out"].mT.double(), io["probe_x"].double()), io["probe_nll_f64"])


@wavenets
@samplers
def test_generation(io, imported, sampler):
    network, io = imported(), on_device(io)
    if "gen_eps" in io:
        noise = io["gen_eps"].T
    else:
        noise = network.distribution.noise(torch.cat([*io.get("gen_u_mix", []), io["gen_u"].T], 1))
    (condition,) = network.conditioner(io["gen_c"], io["g"][:1] if "g" in io else None)
    close(sampled(sampler(network), condition, noise).to(io["gen_x"].dtype), io["gen_x"])


@students
@pytest.mark.parametrize("suffix", ["published", "shifted"])
def test_student(file, io, imported, suffix):
    io = on_device(io)
    student = imported(shift_input=True) if suffix == "shifted" else imported()
    teacher, floor = file.with_name("teacher.pth"), read_settings(file.with_name("config.json"))["log_scale_min"]
    condition = student.conditioner(io["c"], None)
    close(condition.mT, io["student_c_up"])
    flowed = student(io["z"][:, 0], condition)
    close(tuple(flowed), (io[f"sample_{suffix}"][:, 0], io[f"mu_{suffix}"], io[f"log_scale_{suffix}"]))

    # The original's power loss is a sum over every frame, padding included.
    length = io["x"].shape[1]
    settings = replace(StudentSystem.presets["base"], features=student.features, model=student.config, kl_floor=floor)
    settings = replace(settings, power_weight=(length - 1200) // 300 + 1)
    system = StudentSystem(StudentSystem.taught_by(settings, read_model(teacher), teacher))
    system.learn_from(read_model(teacher), teacher, fresh=True)
    system.student.load_state_dict(student.state_dict())
    heard = system.to(DEVICE).eval().teacher(flowed.sample, system.teacher.conditioner(io["c"], None))
    close(heard.mT, io[f"teacher_out_{suffix}"])
    close(regularised_kl(flowed.mean, flowed.log_scale, heard, floor), io[f"kl_map_{suffix}"])

    def losses(lengths):
        return system.distil(io["x"], io["c"], None, io["z"][:, 0], lengths)

    kl = (losses(io["lengths"])["kl"] * (io["lengths"] - 1)).sum() / (io["lengths"] - 1).sum()
    power = losses(torch.full_like(io["lengths"], length))["power"]
    close((kl, power, kl + power.mean()), (io[f"kl_{suffix}"], io[f"power_{suffix}"], io[f"total_{suffix}"]))


def framed_as_published(features, signal):
    "ae-wavenet puts zeros before a signal, and drops the outer frames before it takes derivatives."
    half, hop = features.window_length // 2, features.hop_length
    mel = replace(features, of_classes=None, n_mfcc=None, deltas=0)(F.pad(signal, (half % hop, 0)))
    return cepstra(features, mel[..., half // hop : mel.shape[-1] - half // hop])


@decoders
def test_decoder_features(file, io, imported):
    network, full = imported(), full_size(file)
    codec, classes = network.codec, torch.arange(float(network.codec.classes))
    close(codec.encode(io["audio"]).long(), io["codes"])
    close(codec.decode(classes), io["decode_table_corrected"])
    close(codec.decode(classes - 0.5), io["decode_table_published"])
    close(framed_as_published(network.features, io["x"].float()), io["mfcc"])
    close(framed_as_published(full.features, io["audio"]), io["mfcc_full_of_audio"])
    close(framed_as_published(full.features, full.codec.encode(io["audio"])), io["mfcc_full_of_codes"])

    # What a user gets is those frames, away from the ends, and the decoder expects them where they really are.
    half, hop = full.features.window_length // 2, full.features.hop_length
    ours = full.features(F.pad(io["audio"], (half % hop, 0)))[:13, half // hop :]
    close(ours[:, 1:20], io["mfcc_full_of_codes"][:13, 1:20], atol=2e-3)
    first_centre = half // hop * hop - half % hop
    assert full.conditioner.offset == full.geometry.condition_offset - first_centre


@decoders
def test_geometry(file, imported):
    stored = read_settings(file.with_name("geometry.json"))
    for size, network, config in [("case", imported(), "config.json"), ("full", full_size(file), "config-full.json")]:
        geometry, outputs = network.geometry, read_settings(file.with_name(config))["n_win_batch"]
        start, length, spans = geometry.condition_offset, geometry.stack_length(outputs), network.trunk.stack.spans
        assert stored[size] == {
            "enc_in_len": geometry.input_size(outputs),
            "enc_in_mel_len": geometry.frames(outputs),
            "dec_in_len": length,
            "trim_dec_in": [start, start + length],
            "trim_dec_out": [geometry.output_offset, geometry.output_offset + outputs],
            "trim_ups_out": [0, length],
            "wav_cond_offset": [start, start + length],
            "receptive_field": geometry.receptive_field,
            "leads": [[sum(spans[: n + 1]), sum(spans[n + 1 :]), span, 0] for n, span in enumerate(spans)],
        }


@decoders
@pytest.mark.parametrize("suffix", ["published", "corrected"])
@samplers
def test_decoder(io, imported, suffix, sampler):
    io = on_device(io)
    network = imported(flat_gather=False) if suffix == "corrected" else imported()
    conditioner, geometry, outputs = network.conditioner, network.geometry, io[f"logits_{suffix}"].shape[2]
    x, length = io["x"][:, geometry.condition_offset :].float(), geometry.stack_length(outputs)
    condition = conditioner.with_speakers(conditioner.upsample(io["mfcc"], io["jitter"]), io["speaker"])[:, :length]
    close(condition.mT, io[f"cond_{suffix}"])
    for stack in (network.trunk.stack, network.trunk.stack.plain):
        close(
            (logits := network.trunk.head(stack(network.trunk.embed(x[:, :length]), condition))).mT,
            io[f"logits_{suffix}"],
        )
    close(target := x[:, geometry.receptive_field : length], io["target"].float())
    close(network.distribution.nll(logits[:, :-1], target).mean(), io[f"loss_{suffix}"])

    # The original starts from a receptive field of the recording.
    (condition,) = conditioner.with_speakers(conditioner.upsample(io["mfcc"][:1]), io["speaker"][:1])
    primed, uniform = geometry.receptive_field - 1, io[f"gen_u_{suffix}"][0]
    given = F.pad(x[0, 1 : primed + 1], (0, len(uniform)), value=torch.nan)
    made = sampled(sampler(network), condition[: len(given)], F.pad(uniform, (primed, 0))[:, None], given, x[0, 0])
    close(made.long(), io[f"gen_x_{suffix}"][:, 1 : len(given) + 1])


@students
def test_published_student_imports(file):
    assert full_size(file).config.flow_layers == tuple(read_settings(file.with_name("config-full.json"))["iaf_layers"])


@cases(WAVENETS + STUDENTS + DECODERS)
def test_training_goes_on_with_the_originals_optimiser(file, tmp_path):
    # Moments that are functions of their own weight show that each reaches the right parameter.
    checkpoint, is_decoder = read_original(file), file in DECODERS
    weights = checkpoint["model_state_dict" if is_decoder else "state_dict"]
    for name, weight in weights.items():
        if name.endswith(("conv1x1c.bias", "conv1x1g.bias", "speaker_embedding.bias")):
            weight.zero_()  # these are added into other weights
    trained = [weight for name, weight in weights.items() if not name.endswith(("leads", "eye"))]
    state = {n: {"step": 7, "exp_avg": weight / 8, "exp_avg_sq": weight**2} for n, weight in enumerate(trained)}
    checkpoint["optim" if is_decoder else "optimizer"]["state"] = state
    torch.save(
        checkpoint | {"global_step": 7, "optim_step": 7, "hps": dict(checkpoint.get("hps", {}))},
        init := tmp_path / file.name,
    )
    write_json(tmp_path / "hparams.json", read_settings(file.with_name("config.json")) | UNSTANDARDIZED)
    stored = read_model(init)
    clips = sorted((DEMO_CORPUS / "wavs").iterdir())[:4]
    corpus = tmp_path / "clips.txt"
    corpus.write_text("".join(f"{clip}|This is sentence {index}.|{index % 2}\n" for index, clip in enumerate(clips)))

    options = dict(init=init, sample_clips=0, valid_batches=1, batch_size=2, segment_frames=40)
    options |= dict(teacher=file.with_name("teacher.pth")) if file in STUDENTS else {}
    learn = vocnb.learner(stored.system, corpus, **options)
    (adam,) = learn.optimizers[learn.model.product]
    for weight in learn.model.network.parameters():
        assert_close((adam.state[weight]["exp_avg"], adam.state[weight]["exp_avg_sq"]), (weight / 8, weight**2))
    assert learn.step == 7
    learn.fit_steps(learn.step + 2)
    assert {int(state["step"]) for state in adam.state.values()} == {9}

    afresh = vocnb.learner(stored.system, corpus, reset_optimizer=True, **options)
    assert afresh.step == 0 and not afresh.optimizers[learn.model.product][0].state
    assert_close(afresh.model.network.state_dict(), stored.weights)
