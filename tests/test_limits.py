"""Long inputs are streamed; those past a limit are refused before they cost anything."""

import json
import struct
import subprocess
import sys

import pytest
import soundfile
import torch
from conftest import TESTS, close

import vocnb
from vocnb.dsp.audio import is_generated
from vocnb.dsp.examples import example_speech
from vocnb.dsp.writing import GENERATED_TAG, save_pieces
from vocnb.infer import converter_files, files

VOCODER, CONVERTER = TESTS / "format-1-gans/istft", TESTS / "format-1-gans/vec2wav"


@pytest.mark.parametrize(
    ("source", "options"),
    [("format-1-gans/bigvgan", {}), ("format-1", dict(steps=2)), ("format-1-wavenets/student", {})],
)
def test_a_streamed_file_equals_the_whole(tmp_path, monkeypatch, source, options):
    monkeypatch.setattr(files, "LONG_SECONDS", 0)
    monkeypatch.setattr(files.LongMel.__init__, "__defaults__", (20,))
    model, file = vocnb.load(TESTS / source), example_speech(1).resample(48000).save(tmp_path / "a.flac")
    (made,) = files.vocode_files(model, [file], tmp_path / "out", **options)
    close(vocnb.load_audio(made).samples, model.resynthesize(file, **options).samples, atol=2e-4)


def test_a_long_source_is_converted_in_passages_and_keeps_its_length(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(converter_files, "LONG_SECONDS", 1)
    file = example_speech(3).save(tmp_path / "a.wav")
    assert cli("convert", CONVERTER, file, "--like", file, "--out", tmp_path / "b.wav")[0] == 0
    assert vocnb.load_audio(tmp_path / "b.wav").seconds == 3


def test_a_wav_that_could_pass_4_gb_is_rf64(tmp_path):
    file = save_pieces(tmp_path / "a.wav", [torch.ones(5), -2 * torch.ones(5)], 24000, 3e9, GENERATED_TAG)
    assert soundfile.info(file).format == "RF64" and is_generated(file)
    close(vocnb.load_audio(file).samples, torch.tensor([1.0] * 5 + [-1.0] * 5))


def hollow_wav(path, hours, rate=8000):
    "Silence that takes no room on the disk."
    path.parent.mkdir(exist_ok=True)
    size = int(2 * rate * 3600 * hours)
    fields = b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size
    with path.open("wb") as file:
        file.write(struct.pack("<4sI8sIHHIIHH4sI", *fields))
        file.truncate(size + 44)
    return path


def write_flac_without_length(path, hours):
    "Silence at 1 kHz, with a sample count of 0 in its header, as when it is written to a pipe."
    with soundfile.SoundFile(path, "w", 1000, 1, compression_level=0) as file:
        for _ in range(hours):
            file.write(torch.zeros(3_600_000, dtype=torch.int16).numpy())
    with path.open("r+b") as file:
        file.seek(22)
        file.write(bytes(4))
    return path


CAPPED = """
import json, resource, sys
import vocnb.infer.converter, vocnb.infer.speaker, vocnb.lab.evaluation, vocnb.lab.listening, vocnb.train.build
from vocnb.cli import main

vocnb.load(sys.argv[2])  # compiles what it needs
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for command in json.loads(sys.argv[1]):
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 15, resource.RLIM_INFINITY))
    assert main(command) == 1, command
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_past_a_limit_under_a_cap_of_1_gb_and_15_s(tmp_path):
    days, hour = hollow_wav(tmp_path / "days/a.wav", 50), hollow_wav(tmp_path / "hour/a.wav", 1)
    slow, short = hollow_wav(tmp_path / "slow.wav", 1, rate=2), example_speech(1).save(tmp_path / "short.wav")
    (tmp_path / "book.txt").write_text("Word. " * 10**6)
    (tmp_path / "nested.yml").write_text(
        "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    )
    (tmp_path / "liar.npy").write_bytes(
        b"\x93NUMPY\1\0F\0" + b"{'descr':'<f4','fortran_order':False,'shape':(80,9999999999)}".ljust(69) + b"\n"
    )
    speaker, out = TESTS / "format-1-styletts2/model", ("--out", tmp_path / "out")
    cases = [
        (["vocode", VOCODER, days, *out], "lasts at least 50 hours, and the limit is 24"),
        (["convert", CONVERTER, days, "--like", short, *out], "lasts at least 50 hours, and the limit is 24"),
        (["vocode", VOCODER, write_flac_without_length(tmp_path / "a.flac", 25), *out], "and the limit is 24"),
        (["vocode", VOCODER, slow, *out], "its rate is 2 Hz"),
        (["vocode", VOCODER, tmp_path / "liar.npy", *out], "is not a whole .npy"),
        (["train", "gan", days.parent, *out], "lasts at least 50 hours, and the limit is 37"),
        (["train", "gan", days, "--preset", tmp_path / "nested.yml", *out], "aliases make it over"),
        (["train", "gan", days.parent, "--preset", days, *out], "the limit is 16 MB"),
        (["eval", hour.parent, hour.parent, "--metrics", "mel"], "the limit is 600 s"),
        (["listen", hour.parent, "--out", tmp_path / "a.html"], "too long to rate"),
        (["say", "--file", tmp_path / "book.txt", "--model", speaker, "--out", tmp_path / "a.wav"], "over 5,000,000"),
    ]
    commands = json.dumps([[str(each) for each in command] for command, _ in cases])
    done = subprocess.run([sys.executable, "-c", CAPPED, commands, speaker], capture_output=True, text=True)
    said = [line for line in done.stderr.splitlines() if line.startswith("vocnb: ")]
    assert done.returncode == 0 and all(cause in line for (_, cause), line in zip(cases, said, strict=True)), (
        done.stderr
    )
    assert not (tmp_path / "out").exists()
