"""The `gan` and `vec2wav` systems as a user meets them: commands, Kaldi corpora, originals' files and bad input."""

import json
import shutil
from argparse import Namespace
from functools import partial

import kaldiio
import numpy as np
import pytest
import soundfile
import torch
from conftest import TESTS, close, contents, refused
from reference.make_weights import build
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from toy_gan import Record

import vocnb
from vocnb.cli import main
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.dsp.features import RECIPES
from vocnb.infer.extractors import speech_model
from vocnb.models.vec2wav.tokens import look_up
from vocnb.train.run import Run, read_system_weights

CASE = TESTS / "reference/vec2wav2"
SOURCE, TARGET = DEMO_CORPUS / "wavs/demo-001.ogg", DEMO_CORPUS / "wavs/demo-002.ogg"
QUICK = dict(device="cpu", precision="fp32", sample_clips=0, valid_batches=1)


@pytest.fixture(scope="module")
def converter(tmp_path_factory, own_cache):
    out = tmp_path_factory.mktemp("vec2wav") / "run"
    assert main(["train", "vec2wav", str(DEMO_CORPUS), "--preset", "tiny", "--steps", "8", "--out", str(out)]) == 0
    return out


def test_convert_a_file_and_a_folder(cli, converter, tmp_path):
    speech = example_speech(1).resample(48000).samples.numpy()
    (tmp_path / "in").mkdir()
    soundfile.write(tmp_path / "in/stereo.wav", np.stack([speech, speech], 1), 48000, "FLOAT")
    soundfile.write(tmp_path / "in/click.flac", speech[9000:9100], 48000)
    assert cli("convert", converter, tmp_path / "in", "--like", TARGET, "--out", tmp_path / "out")[0] == 0
    assert (
        cli("convert", converter, tmp_path / "in/stereo.wav", "--like", TARGET, "--out", tmp_path / "one.wav")[0] == 0
    )

    expected = vocnb.load(converter).convert(vocnb.Audio(speech, 48000), like=TARGET)
    for name in ("one.wav", "out/stereo.wav"):
        close(vocnb.load_audio(tmp_path / name).samples, expected.samples.clamp(-1, 1))
    assert (expected.rate, expected.seconds, soundfile.info(tmp_path / "out/click.wav").frames) == (16000, 1, 34)


def test_wrong_commands_and_outputs_are_refused(cli, converter, tiny_run, tmp_path):
    recording = example_speech(1).save(tmp_path / "mine.wav")
    before = contents(tmp_path)
    refused(cli("convert", tiny_run, SOURCE, "--like", TARGET, "--out", tmp_path), "cannot convert voices")
    refused(cli("vocode", converter, SOURCE, "--out", tmp_path), "Use vocnb convert")
    refused(cli("convert", converter, SOURCE, "--like", recording, "--out", recording), "is an input")
    refused(cli("convert", converter, SOURCE, TARGET, "--like", TARGET, "--out", tmp_path / "a.wav"), "2 inputs")
    refused(cli("convert", converter, SOURCE, "--like", tmp_path / "none.wav", "--out", tmp_path), "none.wav")
    refused(cli("convert", converter, SOURCE, "--like", TARGET, "--out", tmp_path / "a.opus"), "End it in .wav")
    assert contents(tmp_path) == before


def test_a_long_clip_is_converted_in_windows(converter):
    model = vocnb.load(converter)
    tokens, prompt = model.tokens(SOURCE), model.prompt(TARGET)
    frames = []
    model.network.frontend.register_forward_pre_hook(lambda _, given: frames.append(given[0].shape[1]))
    made = model.vocode(tokens.repeat(20, 1), prompt)
    assert len(made.samples) == 20 * len(tokens) * 320 and len(frames) > 2 and max(frames) <= 8 * 50


def test_bare_arrays_are_checked(converter):
    model = vocnb.load(converter)
    tokens, prompt = model.tokens(SOURCE), model.prompt(TARGET)
    close(model.vocode(tokens.numpy(), prompt.numpy()).samples, model.vocode([tokens], prompt)[0].samples)
    for given, phrase in {
        (tokens.index_fill(0, torch.tensor(3), 16), prompt): "frame 3 has token 16",
        (tokens.T, prompt): "The tokens: has shape",
        (tokens, prompt[:, :9]): "The prompt: has shape",
        (tokens, str(TARGET)): "expected an array",
    }.items():
        with pytest.raises(vocnb.VocnbError, match=phrase):
            model.vocode(*given)


@pytest.mark.parametrize("system", ["gan", "vec2wav"])
def test_resuming_is_exact(system, tmp_path):
    def train(out, steps):
        vocnb.learner(system, DEMO_CORPUS, "tiny", tmp_path / out, regenerate=system == "vec2wav", **QUICK).fit_steps(
            steps
        )
        return read_system_weights(tmp_path / out)

    train("broken", 6)
    assert_close(train("broken", 9), train("whole", 9), atol=0, rtol=0)


@pytest.mark.parametrize("system", ["gan", "vec2wav"])
def test_two_ranks(system):
    # Batch norms, dropout and spectral convergence depend on how a batch is split, so they are left out.
    own = (
        dict(dropout_rate=0, use_cnn_module=False, prenet_channels=(), batch_frames=180) if system == "vec2wav" else {}
    )

    def gradients(**options):
        fixed = {"stft.weight": 0, "discriminator_start": 0, "algorithm": "sgd", "max_grad_norm": None, "lr": 1e-6}
        learn = vocnb.learner(system, DEMO_CORPUS, "tiny", cbs=[Record()], set=fixed | own, **QUICK, **options)
        learn.fit_steps(2)
        return [*learn.record.gradients, torch.tensor(learn.history[-1]["loss"])]  # the last is the validation's

    for ours, theirs in zip(gradients(devices=2), gradients(), strict=True):
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("system", "generator"), [("gan", "istft"), ("gan", "hifigan"), ("vec2wav", "bigvgan")])
def test_mixed_precision(system, generator, precision):
    options = dict(generator=generator, discriminator_start=0, batch_size=1, init_std=None)
    options |= dict(upsample_scales=(20, 16)) if system == "vec2wav" else {}
    rows = [
        vocnb.learner(system, DEMO_CORPUS, "tiny", cbs=[Record()], **QUICK | options | {"precision": each})
        for each in ("fp32", precision)
    ]
    for learn in rows:
        learn.mixed_precision.scalers = {name: torch.GradScaler("cpu", 8.0) for name in ("generator", "discriminator")}
        learn.fit_steps(1)
    for name in ("generator/loss", "discriminator/loss"):
        assert rows[1].history[0][name] == pytest.approx(rows[0].history[0][name], rel=0.1)
    for exact, rounded in zip(*(learn.record.gradients for learn in rows), strict=True):
        assert torch.cosine_similarity(exact, rounded, 0) > 0.9


def test_vec2wav_has_several_bands_and_validates_the_same_each_time():
    bands = dict(generator="bigvgan", upsample_scales=(10, 8), out_channels=4, use_subband_stft_loss=True)
    learn = vocnb.learner("vec2wav", DEMO_CORPUS, "tiny", **QUICK | bands)
    learn.fit_steps(1)
    assert learn.validate() == learn.validate() and learn.history[0]["generator/subband_magnitude"] > 0


def test_a_multi_band_generator_learns_and_its_average_follows():
    bands = dict(generator="hifigan", upsample_rates=(8, 8), out_channels=4, use_subband_stft_loss=True)
    learn = vocnb.learner("gan", DEMO_CORPUS, "tiny", discriminator_start=100, **QUICK | bands | {"sample_clips": 1})
    before = learn.validate()
    learn.fit_steps(30)
    assert all(learn.history[-1][name] < before[name] for name in ("generator/subband_magnitude", "mel_error"))


def test_init_from_a_run_brings_its_discriminator_and_codebook(converter):
    learn = vocnb.learner("vec2wav", DEMO_CORPUS, "small", init=converter, **QUICK)
    kept, own = read_system_weights(converter), learn.model.state_dict()
    names = [name for name in kept if name.startswith(("discriminator.", "generator.codebook", "mel_"))]
    assert_close([own[name] for name in names], [kept[name] for name in names])


def test_short_clips_are_named_or_padded(tmp_path, caplog):
    for name, seconds in dict(blip=0.05, half=0.5, long=2, other=2.5).items():
        example_speech(seconds).save(tmp_path / f"{name}.wav")
    (tmp_path / "valid.txt").write_text("other")
    learn = vocnb.learner("vec2wav", tmp_path, "tiny", segment_frames=50, discriminator_start=0, **QUICK)
    assert "1 clips do not have" in caplog.text and "blip.wav" in caplog.text
    assert sorted(learn.dls.one_batch().names) == ["half.wav", "long.wav"]
    learn.fit_steps(10)
    assert not any("Skipped" in line for line in caplog.messages)
    for limit, kept in ({"min_num_frames": 30}, "long.wav"), ({"max_num_frames": 30}, "half.wav"):
        assert vocnb.learner("vec2wav", tmp_path, "tiny", **limit, **QUICK).dls.one_batch().names == [kept]
    with pytest.raises(vocnb.VocnbError, match="no clip has from 600"):
        vocnb.learner("vec2wav", tmp_path, "tiny", min_num_frames=600, **QUICK)


@pytest.fixture
def recipe(tmp_path):
    "The original's `data/` and `feats/`, sized for the reference case."
    random, speech = np.random.default_rng(0), example_speech(3).resample(24000)
    speech.save(tmp_path / "rec.wav")
    for split, names in dict(train_all="abc", dev_all="d").items():
        indices = {name: "abcd".index(name) for name in names}
        (data := tmp_path / "data" / split).mkdir(parents=True)
        (data / "wav.scp").write_text("rec rec.wav\n")
        (data / "segments").write_text("".join(f"{name} rec {n / 2} {n / 2 + 1}\n" for name, n in indices.items()))
        (data / "utt2num_frames").write_text("".join(f"{name} 98\n" for name in names))
        for kind, make in dict(
            vqidx=lambda n: random.integers(20, size=(98, 2)).astype(float),
            normed_fbank=lambda n: RECIPES["vec2wav"](speech.samples[12000 * n :][:24000]).T.numpy(),
            wavlm_l6=lambda n: random.normal(size=(49, 48)).astype("f4"),
        ).items():
            (feats := tmp_path / "feats" / kind / split).mkdir(parents=True)
            kaldiio.save_ark(
                str(feats / "feats.ark"), {name: make(n) for name, n in indices.items()}, str(feats / "feats.scp")
            )
    np.save(tmp_path / "feats/vqidx/codebook.npy", random.normal(size=(2, 20, 16)).astype("f4"))
    return tmp_path


def train_on(cli, recipe, *options):
    settings = "--preset", CASE / "config.yml", "--set", "min_num_frames=none", "sample_seconds=0.3", "sample_clips=1"
    return cli("train", "vec2wav", recipe / "data", *settings, "--steps", 2, "--out", recipe / "run", *options)


def test_the_originals_recipe_trains(cli, recipe):
    assert train_on(cli, recipe)[0] == 0
    assert cli("check", recipe / "data")[0] == 0
    rows = Run(recipe / "run").history()
    assert {"generator/frontend_mel", "generator/feature_matching", "discriminator/real"} <= rows[0].keys()
    model = vocnb.load(recipe / "run")
    assert_close(model.network.codebook.numpy(), np.load(recipe / "feats/vqidx/codebook.npy"))
    with pytest.raises(vocnb.VocnbError, match="no encoder for its tokens"):
        model.tokens(SOURCE)

    # The audio that is trained on is what the given mel was made from, window for window.
    learn = vocnb.learner("vec2wav", recipe / "data", out=recipe / "run")
    batch = learn.dls.one_batch()
    for audio, mel, offset in zip(batch.audio, batch.mel, batch.offsets, strict=True):
        close(RECIPES["vec2wav"](audio[12:])[:40], mel[:40, offset + 1 : offset + 15], atol=0.03)


def spoil(recipe, kind, matrix):
    scp = recipe / "feats" / kind / "train_all/feats.scp"
    np.save(recipe / "b.npy", matrix) if matrix is not None else None
    kept = [line for line in scp.read_text().splitlines() if not line.startswith("b ")]
    scp.write_text("\n".join(kept + [f"b {recipe / 'b.npy'}"] * (matrix is not None)))


@pytest.mark.parametrize(
    ("kind", "matrix", "phrase"),
    [
        ("wavlm_l6", None, "Utterance b: is not in"),
        ("vqidx", np.zeros((90, 2)), "Utterance b: its lengths in frames disagree"),
        ("wavlm_l6", np.zeros((98, 48)), "prompt_fold_by_2"),
        ("vqidx", np.full((98, 2), 20), "utterance b: frame 0 has token 20"),
        ("normed_fbank", np.full((98, 80), np.nan), "utterance b: holds NaN"),
    ],
)
def test_bad_features_name_their_utterance(cli, recipe, kind, matrix, phrase):
    spoil(recipe, kind, matrix)
    refused(train_on(cli, recipe), phrase)
    assert not (recipe / "run").exists()


def test_lengths_within_the_tolerance_are_cut(cli, recipe):
    spoil(recipe, "vqidx", np.zeros((1, 96, 2)))
    learn = vocnb.learner("vec2wav", recipe / "data", CASE / "config.yml", min_num_frames=None)
    assert [each.frames for each in learn.dls.train.dataset] == [98, 96, 98]
    assert learn.dls.one_batch().content.shape[::2] == (3, 2)


@pytest.mark.parametrize("system", ["gan", "vec2wav"])
def test_a_command_in_a_list_is_never_run(cli, tmp_path, system):
    (tmp_path / "wav.scp").write_text(f"good {SOURCE}\nevil touch {tmp_path / 'ran'} |\n")
    refused(
        cli("train", system, tmp_path, "--preset", "tiny", "--out", tmp_path / "run"),
        "line 2: utterance evil",
        "runs none",
    )
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def pretrained(tmp_path):
    "The authors' `pretrained/` folder, with random weights, Adam's state and a vq-wav2vec."
    (folder := tmp_path / "pretrained").mkdir()
    checkpoint = build(json.loads((CASE / "keys.json").read_text())) | dict(steps=7, optimizer={})
    for part, weights in checkpoint["model"].items():
        trained = [
            each
            for name, each in weights.items()
            if not any(word in name for word in ("running_", "num_batches", "filter"))
        ]
        state = {n: dict(step=7, exp_avg=each / 1000, exp_avg_sq=each.square()) for n, each in enumerate(trained)}
        checkpoint["optimizer"][part] = dict(state=state, param_groups=[dict(params=list(state))])
    torch.save(checkpoint, folder / "generator.ckpt")
    flags = "outdir: exp\nrank: 0\nvq_codebook: /their/codebook.npy\ntrain_wav_scp: /their/wav.scp\nresume: ''\n"
    (folder / "config.yml").write_text((CASE / "config.yml").read_text() + flags)

    torch.manual_seed(0)
    shapes = {"feature_extractor.conv_layers.0.0.weight": (32, 1, 465), "vector_quantizer.embedding": (20, 2, 16)}
    shapes |= {
        f"vector_quantizer.projection.{name}": shape
        for name, shape in {"0.weight": (32, 16, 1), "1.weight": 32, "1.bias": 32}.items()
    }
    args = Namespace(vq_type="kmeans", vq_groups=2, conv_feature_layers="[(32, 465, 160)]")
    torch.save(
        dict(args=args, model={name: torch.randn(shape) for name, shape in shapes.items()}),
        folder / "vq-wav2vec_kmeans.pt",
    )
    return folder


@pytest.fixture
def extractor(tmp_path):
    import transformers

    sizes = dict(hidden_size=48, num_attention_heads=2, intermediate_size=8, conv_dim=[8] * 7, num_hidden_layers=7)
    transformers.WavLMModel(transformers.WavLMConfig(**sizes)).save_pretrained(tmp_path / "wavlm")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "wavlm")
    return tmp_path / "wavlm"


def test_the_authors_model_converts_and_trains_on(cli, pretrained, extractor, tmp_path):
    model, run = tmp_path / "model", tmp_path / "run"
    assert cli("import", pretrained / "generator.ckpt", "--set", f"extractor={extractor}", "--out", model)[0] == 0
    shutil.rmtree(pretrained)
    converter, speech = vocnb.load(model), example_speech(1)
    tokens, prompt = converter.tokens(speech), converter.prompt(speech)
    assert (tokens.shape, prompt.shape) == ((100, 2), (49, 48)) and len(tokens.unique()) > 5
    expected = converter.network(look_up(converter.network.codebook, tokens)[None], prompt[None])[0][0]
    close(converter.convert(speech, like=speech).samples, expected)

    partly = vocnb.learner("vec2wav", DEMO_CORPUS, init=model, partial=True, min_num_frames=None, **QUICK).vocoder()
    assert torch.equal(partly.tokens(speech), tokens)

    options = dict(QUICK, out=run, preset=CASE / "config.yml", batch_frames=100, min_num_frames=None)
    learn = vocnb.learner("vec2wav", DEMO_CORPUS, init=model, **options)
    assert learn.step == 7
    for part, (adam,) in learn.optimizers.items():
        for weight in (each for each in learn.model.get_submodule(part).parameters() if each.requires_grad):
            assert_close(adam.state[weight]["exp_avg"], weight.detach() / 1000)
    learn.fit_steps(8)
    shutil.rmtree(model)
    resumed = vocnb.learner("vec2wav", DEMO_CORPUS, init=model, **options)
    assert_close(resumed.dls.one_batch().content, learn.dls.one_batch().content)


def test_another_extractor_is_noticed(extractor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocnb.learner("vec2wav", DEMO_CORPUS, "tiny", run := tmp_path / "run", extractor="wavlm", **QUICK).fit_steps(1)
    monkeypatch.chdir(run)
    assert (model := vocnb.load(run)).tokens(SOURCE).any()

    weights = load_file(extractor / "model.safetensors")
    save_file({name: each.flip(0) for name, each in weights.items()}, extractor / "model.safetensors")
    start = partial(vocnb.learner, "vec2wav", DEMO_CORPUS, **QUICK)
    for use in lambda: vocnb.load(run).tokens(SOURCE), partial(start, out=run), partial(start, init=run):
        with pytest.raises(vocnb.VocnbError, match="is not what this model was trained on"):
            use()
    refitted = start(init=run, partial=True).vocoder()
    assert refitted.tokens(SOURCE).any() and not torch.allclose(refitted.network.codebook, model.network.codebook)


def test_a_given_codebook_gives_the_tokens_that_were_trained_on(extractor, tmp_path):
    speech = example_speech(2).resample(16000)
    rows = speech_model(str(extractor), (3,), torch.device("cpu"))(
        vocnb.load_audio(speech.save(tmp_path / "a.wav")).samples
    )
    np.save(tmp_path / "codebook.npy", rows[::5].numpy())
    np.save(tmp_path / "a.npy", tokens := torch.cdist(rows, rows[::5]).argmin(1).numpy())
    (tmp_path / "wav.scp").write_text("a a.wav")
    (tmp_path / "vqidx.scp").write_text("a a.npy")
    learn = vocnb.learner("vec2wav", tmp_path, "tiny", token_extractor=extractor, token_layer=3, **QUICK)
    assert learn.vocoder().tokens(tmp_path / "a.wav")[: len(tokens), 0].tolist() == tokens.tolist()


def test_an_extractor_with_another_frame_rate_is_refused(tmp_path):
    import transformers

    sizes = dict(hidden_size=16, num_attention_heads=2, intermediate_size=8, conv_dim=[8] * 13, num_hidden_layers=4)
    transformers.SEWModel(transformers.SEWConfig(**sizes)).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(vocnb.VocnbError, match="changes its frame rate"):
        vocnb.learner("vec2wav", DEMO_CORPUS, "tiny", extractor=tmp_path)


def test_a_vq_wav2vec_gives_a_new_model_its_tokens(pretrained, tmp_path):
    file = pretrained / "vq-wav2vec_kmeans.pt"
    vocnb.learner("vec2wav", DEMO_CORPUS, "tiny", tmp_path / "run", token_extractor=file, **QUICK).fit_steps(1)
    theirs = vocnb.load(pretrained / "generator.ckpt").tokens(speech := example_speech(1))
    ours = vocnb.load(tmp_path / "run").tokens(speech)[:, :2]
    assert ((ours == theirs[::2]) | (ours == theirs[1::2])).all()


def test_an_unsafe_config_or_codebook_is_refused(cli, pretrained, tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))
    (pretrained / "vq-wav2vec_kmeans.pt").unlink()
    command = "import", pretrained / "generator.ckpt", "--out", tmp_path / "model"
    refused(cli(*command, "--set", f"vq_codebook={tmp_path / 'objects.npy'}"), "objects.npy")
    (pretrained / "config.yml").write_text(f"hop_size: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']")
    refused(cli(*command), "config.yml")
    assert not (tmp_path / "ran").exists()


def test_a_hifigan_is_fine_tuned_from_its_checkpoint(tmp_path, caplog):
    case = TESTS / "reference-vocoders/hifigan-1"
    torch.save(build(json.loads((case / "keys.json").read_text())), file := tmp_path / "g_02500000")
    with pytest.raises(vocnb.VocnbError, match=r"Put its config\.json beside it"):
        vocnb.load(file)
    shutil.copy(case / "config.json", tmp_path)
    learn = vocnb.learner("gan", DEMO_CORPUS, init=file, scales=0, period_channels=(2, 8), **QUICK)
    assert "has no discriminator" in caplog.text and learn.settings.training.segment_frames == 8192 // 64
    close(learn.vocoder().resynthesize(SOURCE).samples, vocnb.load(file).resynthesize(SOURCE).samples)
