"""A model's output is tagged as generated, and nothing else is ever overwritten."""

import json

import pytest
import soundfile
import torch
from conftest import TESTS, contents, refused

import vocnb
from vocnb.dsp.decoding import probe_audio
from vocnb.dsp.examples import example_speech
from vocnb.infer import converter_files, files
from vocnb.lab import prepare as prepare_module

VOCODER = TESTS / "format-1-gans/istft"
CONVERTER = TESTS / "format-1-gans/vec2wav"
SPEAKER = TESTS / "format-1-styletts2/model"


@pytest.fixture
def recording(tmp_path):
    return example_speech(1).save(tmp_path / "in/a.wav")


@pytest.fixture(params=["vocode", "convert"])
def command(request, recording):
    return ["vocode", VOCODER] if request.param == "vocode" else ["convert", CONVERTER, f"--like={recording}"]


def test_every_model_output_is_generated(recording):
    vocoder = vocnb.load(VOCODER)
    converter = vocnb.load(CONVERTER)
    speaker = vocnb.load(SPEAKER)
    mel = vocoder.features(recording)
    outputs = [
        vocoder.vocode(mel),
        vocoder.resynthesize(recording),
        *vocoder.stream(mel),
        converter.convert(recording, like=recording),
        converter.vocode(converter.tokens(recording), converter.prompt(recording)),
        speaker.say("One. Two."),
        *speaker.stream("One. Two."),
    ]
    assert all(output.generated for output in outputs)
    assert not vocnb.load_audio(recording).generated


def test_command_replaces_only_generated_audio(cli, command, recording, tmp_path):
    target = example_speech(0.5).save(tmp_path / "out/a.wav")
    before = contents(tmp_path)
    refused(cli(*command, recording, "--out", target.parent), target, "is not generated audio")
    assert contents(tmp_path) == before
    target.unlink()
    for _ in range(2):
        assert cli(*command, recording, "--out", target.parent)[0] == 0
    assert probe_audio(target).generated and not probe_audio(target).from_training_clip


@pytest.mark.parametrize("name", ["out.wav", "out.flac"])
def test_output_file_takes_one_input(cli, command, recording, tmp_path, name):
    other = example_speech(0.5).save(tmp_path / "b.wav")
    refused(cli(*command, recording, other, "--out", tmp_path / name), name, "there are 2 inputs")
    assert not (tmp_path / name).exists()
    assert cli(*command, recording, "--out", tmp_path / name)[0] == 0
    assert vocnb.load_audio(tmp_path / name).seconds == 1


def test_generated_audio_beside_recordings_is_not_input(cli, command, recording, tmp_path, caplog):
    vocnb.Audio(example_speech(1).samples, 22050, generated=True).save(tmp_path / "in/earlier/b.wav")
    assert cli(*command, recording.parent, "--out", tmp_path / "first")[0] == 0
    assert [path.name for path in (tmp_path / "first").iterdir()] == ["a.wav"]
    assert caplog.text.count("skipped generated audio files: 1") == 1
    assert cli(*command, tmp_path / "in/earlier", "--out", tmp_path / "second")[0] == 0
    assert (tmp_path / "second/b.wav").exists()


def test_streamed_output_is_tagged(cli, command, recording, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LONG_SECONDS", 0.6)
    monkeypatch.setattr(converter_files, "LONG_SECONDS", 0.6)
    assert cli(*command, recording, "--out", tmp_path / "out.wav")[0] == 0
    assert probe_audio(tmp_path / "out.wav").generated


def test_output_of_a_training_clip_is_tagged(recording, tmp_path):
    held_out = example_speech(0.5).save(tmp_path / "b.wav")
    outputs = files.vocode_files(
        vocnb.load(VOCODER), [recording, held_out], tmp_path / "out", is_training_clip=lambda path: path == recording
    )
    tags = [(info.generated, info.from_training_clip) for info in map(probe_audio, outputs)]
    assert tags == [(True, True), (True, False)]


def test_say_replaces_only_its_own_outputs(cli, recording, tmp_path):
    say = ["say", "Two cats.", "--model", SPEAKER]
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps([{"text": "mine", "start": 0}]))
    before = contents(tmp_path)
    refused(cli(*say, "--out", recording), "is not generated audio")
    refused(cli(*say, "--out", tmp_path / "a.mp3", "--timings", settings), settings)
    assert contents(tmp_path) == before
    for _ in range(2):
        assert cli(*say, "--out", tmp_path / "a.mp3", "--timings", tmp_path / "a.json")[0] == 0
    assert probe_audio(tmp_path / "a.mp3").generated


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    "Adds a recording of the speech at each of `gains` to one corpus, with a transcriber that needs no download."
    monkeypatch.setattr(prepare_module, "transcriber", lambda *_: lambda clips: ["Either | or\nboth"] * len(clips))

    def add_recording(name, gains):
        speech = example_speech(3)
        parts = [part for gain in gains for part in (gain * speech.samples, torch.zeros(2 * speech.rate))]
        return vocnb.prepare(vocnb.Audio(torch.cat(parts), speech.rate).save(tmp_path / name), tmp_path / "corpus")

    return add_recording


def test_prepare_keeps_a_quiet_passage_and_reports_the_rest(prepare, caplog):
    metadata = prepare("talk.wav", [1, 0.01, 1])
    rows = [line.split("|") for line in metadata.read_text().splitlines()]
    assert [row[1:] for row in rows] == [["Either or both"]] * 3
    clips = [metadata.parent / f"wavs/{name}.wav" for name, _ in rows]
    durations = [vocnb.load_audio(clip).seconds for clip in clips]
    assert durations == pytest.approx([3.1] * 3, abs=0.15)  # with margins of up to 0.1 s
    assert f"Dropped {15 - sum(durations):.1f} s" in caplog.text
    assert not any(probe_audio(clip).generated for clip in clips)


def test_prepare_keeps_edited_clips_and_rows(prepare):
    metadata = prepare("first.wav", [1, 0.5])
    edited_clip = min((metadata.parent / "wavs").iterdir())
    soundfile.write(edited_clip, example_speech(1).samples.numpy(), 22050)
    edited_bytes = edited_clip.read_bytes()
    edited_rows = metadata.read_text().replace("Either", "Corrected", 1).rstrip()
    metadata.write_text(edited_rows)
    prepare("second.wav", [0.7])
    assert metadata.read_text().startswith(f"{edited_rows}\nsecond-")

    metadata.unlink()  # so the first recording is cut again
    prepare("first.wav", [1, 0.5])
    assert edited_clip.read_bytes() == edited_bytes and edited_clip.stem not in metadata.read_text()


def test_prepare_rejects_a_directory_of_other_recordings(prepare, tmp_path):
    example_speech(1).save(tmp_path / "corpus/mine.wav")
    with pytest.raises(vocnb.VocnbError, match="was not made by vocnb prepare"):
        prepare("talk.wav", [1])
