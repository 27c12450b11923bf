"""Every key of an upstream config changes a setting, is rejected, or is reported as having no effect."""

import copy
import json
import re
from functools import partial

import pytest
import torch
from conftest import REFERENCE, TESTS

from vocnb.core.config import flatten
from vocnb.core.errors import VocnbError
from vocnb.core.ignored_settings import collect_ignored
from vocnb.core.pickles import read_original
from vocnb.core.typed import read_settings
from vocnb.dsp.examples import example_speech
from vocnb.infer import original_ae_wavenet, original_fregrad, original_gan, original_wavenet
from vocnb.infer.load import read_model
from vocnb.systems.registry import SYSTEMS, find_system, preset_settings, settings_from
from vocnb.systems.system import RunOptions

VOCODERS = TESTS / "reference-vocoders"
HIFIGAN = next(file for file in sorted(VOCODERS.glob("*/config.json")) if "activation" not in read_settings(file))
BIGVGAN = next(file for file in sorted(VOCODERS.glob("*/config.json")) if "activation" in read_settings(file))

# These options differ from what null means, so that null is a change.
WAVENET_OPTIONS = dict(clip_thresh=3, checkpoint_interval=700)
R9Y9_OPTIONS = WAVENET_OPTIONS | dict(standardise=False, win_length=96)
GAN_OPTIONS = dict(
    win_size=96,
    segment_size=2048,
    batch_size=6,
    learning_rate=3e-4,
    adam_b1=0.7,
    adam_b2=0.9,
    lr_decay=0.99,
    seed=5,
    fmax_for_loss=5000,
    checkpoint_interval=700,
    num_gpus=2,
    dist_config=dict(dist_backend="gloo", world_size=2),
)
BIGVGAN_OPTIONS = dict(
    clip_grad_norm=50,
    mpd_reshapes=[2, 3],
    resolutions=[[256, 64, 128]],
    use_spectral_norm=False,
    use_multiscale_melloss=False,
    lambda_melloss=20,
    cqtd_filters=8,
)
VEC2WAV_OPTIONS = dict(generator_grad_norm=3, discriminator_grad_norm=4, save_interval_steps=700)
STYLETTS2_OPTIONS = dict(save_freq=7, data_params=dict(train_data="a.txt", val_data="b.txt", root_path="wavs"))
CONFIGS = {
    "r9y9": ("wavenet", REFERENCE / "wavenet-mol/config.json", R9Y9_OPTIONS),
    "r9y9-mulaw": ("wavenet", REFERENCE / "wavenet-mulaw/config.json", R9Y9_OPTIONS),
    "r9y9-legacy": ("wavenet", REFERENCE / "wavenet-legacy/config.json", WAVENET_OPTIONS),
    "student": ("student", REFERENCE / "student/config.json", WAVENET_OPTIONS),
    "ae-wavenet": ("ae-wavenet", REFERENCE / "ae-wavenet/config.json", dict(save_interval=700)),
    "fregrad": ("fregrad", REFERENCE / "fregrad/config.json", dict(checkpoint_interval=700)),
    "hifigan": ("gan", HIFIGAN, GAN_OPTIONS),
    "bigvgan": ("gan", BIGVGAN, GAN_OPTIONS | BIGVGAN_OPTIONS),
    "vec2wav": ("vec2wav", REFERENCE / "vec2wav2/config.yml", VEC2WAV_OPTIONS),
    "styletts2": ("styletts2-finetune", REFERENCE / "styletts2-training/config.yml", STYLETTS2_OPTIONS),
}
IMPORTERS = {
    "r9y9": (original_wavenet, "checkpoint.pth"),
    "r9y9-legacy": (original_wavenet, "checkpoint.pth"),
    "student": (original_wavenet, "checkpoint.pth"),
    "ae-wavenet": (original_ae_wavenet, "checkpoint.ckpt"),
    "fregrad": (original_fregrad, "weights.pt"),
    "hifigan": (original_gan, None),
}


def load_config(name):
    _, path, options = CONFIGS[name]
    return read_settings(path) | options


def write_config(directory, config):
    path = directory / "config.json"
    path.write_text(json.dumps(config))
    return path


def perturb_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return 2 * value if value > 0 else 2
    if isinstance(value, list):
        return [*value[:-1], perturb_value(value[-1])]
    return 2 if value is None else f"{value}x"


def replace_key(config, key, value):
    result = copy.deepcopy(config)
    *groups, leaf = key.split(".")
    level = result
    for group in groups:
        level = level[group]
    level[leaf] = value
    return result


def find_dropped_keys(config, translate, caplog, extra_values=()):
    "Return each `key=value` for which `translate` gives an unchanged result, no error and no report."
    baseline = translate(config)
    dropped = []
    for key, original in flatten(config).items():
        for value in [perturb_value(original), *extra_values]:
            if value == original:
                continue
            caplog.clear()
            try:
                with collect_ignored():
                    result = translate(replace_key(config, key, value))
            except VocnbError:
                continue
            assert len(caplog.messages) <= 1
            reported = re.findall(r"(?:effect:|,) ([\w.]*\w)", "".join(caplog.messages))
            is_reported = any(name.rpartition(".")[2] in key.split(".") for name in reported)
            if result == baseline and not is_reported:
                dropped.append(f"{key}={value}")
    return dropped


@pytest.mark.parametrize("name", CONFIGS)
def test_preset_drops_no_key(name, caplog):
    system = find_system(CONFIGS[name][0])
    translate = partial(system.amend, system.presets["base"])
    assert find_dropped_keys(load_config(name), translate, caplog, extra_values=[None]) == []


@pytest.mark.parametrize("name", IMPORTERS)
def test_import_drops_no_key(name, caplog):
    importer, file_name = IMPORTERS[name]
    config_path = CONFIGS[name][1]
    if file_name:
        checkpoint = read_original(config_path.with_name(file_name))
    else:
        checkpoint = {"generator": {"conv_pre.weight": torch.zeros(1, 1, 1)}}
    checkpoint.pop("optimizer", None)

    def translate(config):
        stored = importer.convert(checkpoint, [config_path, config_path], config)
        return stored.features, stored.architecture, stored.training["settings"]

    assert find_dropped_keys(load_config(name), translate, caplog) == []


@pytest.mark.parametrize("name", CONFIGS)
def test_checkpoint_interval_reaches_save_every(name, tmp_path):
    settings = preset_settings(find_system(CONFIGS[name][0]), write_config(tmp_path, load_config(name)))
    if name == "styletts2":
        settings = settings.in_steps(clips=100 * settings.training.batch_size)
    assert settings.run.save_every == 700


def test_imported_checkpoint_keeps_its_interval_and_logs_one_line(tmp_path, caplog):
    config = write_config(tmp_path, load_config("r9y9-legacy"))
    stored = read_model(REFERENCE / "wavenet-legacy/checkpoint.pth", config)
    (message,) = caplog.messages
    assert message.startswith(f"{config}: these settings have no effect: ") and "num_workers" in message
    assert settings_from(find_system("wavenet"), stored, None).run.save_every == 700


def test_builtin_presets_set_no_checkpoint_interval():
    for name in SYSTEMS:
        for settings in find_system(name).presets.values():
            assert settings.run.save_every == RunOptions().save_every
            assert settings.run.keep_checkpoints == RunOptions().keep_checkpoints
            assert getattr(settings.run, "save_freq", None) is None


@pytest.mark.parametrize(
    "system, config, expected",
    [
        ("wavenet", dict(max_time_steps=None), "max_time_steps=null"),
        ("styletts2-finetune", dict(load_only_params=False), "load_only_params=False"),
        ("styletts2-first", dict(model_params=dict(slm=dict(sr=24000))), "slm.sr=24000"),
    ],
)
def test_unimplemented_value_is_reported(system, config, expected, tmp_path, caplog):
    preset_settings(find_system(system), write_config(tmp_path, config))
    (message,) = caplog.messages
    assert expected in message


def test_preset_architecture_overridden_by_initial_model_is_reported(tmp_path, caplog):
    stored = read_model(TESTS / "format-1")
    layer_count = stored.architecture["residual_layers"]
    preset = write_config(tmp_path, dict(residual_layers=30, batch_size=3))
    settings = settings_from(find_system("fregrad"), stored, preset)
    assert settings.training.batch_size == 3
    assert caplog.messages == [
        f"{preset}: these settings have no effect: model.residual_layers (the model has {layer_count})."
    ]


def test_ae_wavenet_follows_every_learning_rate():
    system = find_system("ae-wavenet")
    rates = [1e-5, 3e-4, 2e-4, 7e-5]
    changes = dict(learning_rate_steps=[0, 4e2, 6e2, 8e2], learning_rate_rates=rates)
    optimizer = system.amend(system.presets["base"], changes).optimizer
    assert [optimizer.lr_at(step) for step in (399, 400, 600, 10**7)] == pytest.approx(rates)


@pytest.mark.parametrize("name", SYSTEMS)
def test_common_setting_names_work_for_every_system(name):
    system = find_system(name)
    settings = system.amend(system.presets["base"], dict(fft_size=4096, learning_rate=0.125))
    assert (settings.features.n_fft, settings.optimizer.lr) == (4096, 0.125)
    if hasattr(settings, "discriminator"):
        assert system.amend(settings, dict(discriminator_periods="2,13")).discriminator.periods == (2, 13)


@pytest.mark.parametrize(
    "key, expected",
    [
        ("discriminator_lr", "Did you mean 'discriminator_optimizer.lr'?"),
        ("batchsize", "Did you mean 'batch_size'?"),
        ("discriminator_depth", "Choose from"),
        ("frame_size", "Choose from"),
    ],
)
def test_unknown_setting_gets_no_unrelated_suggestion(key, expected):
    system = find_system("gan")
    with pytest.raises(VocnbError, match=re.escape(expected)):
        system.amend(system.presets["base"], {key: 1})


def import_arctic_model(**changes):
    "Import the legacy reference checkpoint with the CMU ARCTIC release's rate and speaker count."
    path = REFERENCE / "wavenet-legacy/checkpoint.pth"
    checkpoint = read_original(path)
    checkpoint["state_dict"]["embed_speakers.weight"] = torch.zeros(7, 4)
    config = read_settings(path.with_name("config.json")) | dict(sample_rate=16000) | changes
    return original_wavenet.convert(checkpoint, [path, path], config)


@pytest.mark.parametrize(
    "changes", [dict(allow_clipping_in_normalization=False), dict(preset="", presets={}), dict(offset=0.01)]
)
def test_early_r9y9_config_uses_mel_offset(changes):
    speech = example_speech(0.5)
    early_mel = import_arctic_model(**changes).features.analyse(speech)[1]
    later_mel = import_arctic_model(legacy=True).features.analyse(speech)[1]
    magnitude = 10 ** ((100 * later_mel - 80) / 20)
    expected = (20 * torch.log10(magnitude + 0.01) + 80) / 100
    torch.testing.assert_close(early_mel, expected.clamp(0, 1), atol=1e-3, rtol=0)  # the later formula clips at -80 dB


def test_ambiguous_arctic_config_requires_mel_offset():
    with pytest.raises(VocnbError, match=r"offset=0\.01 .* offset=0 "):
        import_arctic_model()
    assert import_arctic_model(offset=0).features.offset == 0
