"""Every common format decodes to its full length, and a damaged file is an error that names it."""

import io
import os
import random
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
import torch

import vocnb
from vocnb.core.errors import VocnbError
from vocnb.dsp import audio as audio_module
from vocnb.dsp import spans
from vocnb.dsp.audio import read_channels, read_seconds
from vocnb.dsp.decoding import probe_audio
from vocnb.dsp.examples import example_speech
from vocnb.dsp.finding import find_files
from vocnb.dsp.recordings import read_pieces

RATE = 48000
SECONDS = 3
SPEECH = example_speech(SECONDS).resample(RATE).samples.numpy()
FORMATS = {  # file extension: muxer, encoder
    "wav": ("wav", "pcm_s24le"),
    "aiff": ("aiff", "pcm_s16be"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "m4a": ("ipod", "aac"),
    "m4b": ("ipod", "alac"),
    "webm": ("webm", "libopus"),
    "mp4": ("mp4", "aac"),
    "mov": ("mov", "pcm_s16le"),
    "mkv": ("matroska", "aac"),
    "3gp": ("3gp", "aac"),
    "avi": ("avi", "libmp3lame"),
    "mpg": ("mpeg", "mp2"),
    "mts": ("mpegts", "aac"),
}
VIDEO_EXTENSIONS = {"mp4", "mov", "mkv", "3gp", "avi", "mts"}


class Pipe(io.BytesIO):
    "An output in which a muxer cannot go back to complete the header."

    def seekable(self):
        return False


def encode(extension, samples=SPEECH, rate=RATE, layout="mono", piped=False):
    "The bytes of a file with `samples` in each channel, or with no sound track if `samples` is None."
    muxer, encoder = FORMATS[extension]
    output = Pipe() if piped else io.BytesIO()
    options = {"movflags": "frag_keyframe+empty_moov"} if piped and muxer == "mp4" else {}
    with av.open(output, "w", muxer, options=options) as container:
        video = container.add_stream("mpeg4", 5, width=16, height=16) if extension in VIDEO_EXTENSIONS else None
        sound = container.add_stream(encoder, rate, layout=layout) if samples is not None else None
        if video:
            for _ in range(5 * (SECONDS + 1)):  # the picture outlasts the sound
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(video.encode(None))
        if sound:
            planes = np.tile(samples, (av.AudioLayout(layout).nb_channels, 1))
            frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
            frame.rate = rate
            frame.pts = 0
            container.mux(sound.encode(frame))
            container.mux(sound.encode(None))
    return output.getvalue()


def encode_with_libsndfile(format, samples=SPEECH, rate=RATE, **options):
    output = io.BytesIO()
    soundfile.write(output, samples, rate, format=format, **options)
    return output.getvalue()


@pytest.fixture
def write_file(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


def assert_holds_speech(samples, repeat_count=1):
    "`samples` are `SPEECH` `repeat_count` times, apart from a codec's delay and padding."
    assert 0 <= len(samples) - repeat_count * len(SPEECH) < repeat_count * 0.07 * RATE
    for part in np.array_split(samples.numpy(), repeat_count):
        spectrum = np.fft.rfft(part, 2 * len(SPEECH)) * np.fft.rfft(SPEECH, 2 * len(SPEECH)).conj()
        assert np.fft.irfft(spectrum).max() / np.square(SPEECH).sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("extension", FORMATS)
def test_format_decodes_to_full_length(write_file, extension):
    path = write_file(f"a.{extension}", encode(extension, layout="stereo"))
    whole = vocnb.load_audio(path)
    assert_holds_speech(whole.samples)
    assert torch.equal(torch.cat([piece.samples for piece in read_pieces(path, size=50_000)]), whole.samples)
    assert (probe_audio(path).rate, probe_audio(path).channel_count) == (RATE, 2)
    assert read_seconds(path) == pytest.approx(SECONDS, abs=0.1)
    renamed = path.rename(path.with_name("take 1"))
    assert find_files(path.parent) == [renamed]
    assert torch.equal(vocnb.load_audio(renamed).samples, whole.samples)


@pytest.mark.parametrize("extension", ["wav", "flac", "mp3", "webm", "mp4"])
def test_file_without_length_in_header_decodes_to_full_length(write_file, extension):
    path = write_file(f"a.{extension}", encode(extension, piped=True))
    assert_holds_speech(vocnb.load_audio(path).samples)
    assert read_seconds(path) == pytest.approx(SECONDS, abs=0.1)


def test_vbr_mp3_without_xing_frame_decodes_to_full_length(write_file):
    data = encode_with_libsndfile("mp3", np.concatenate([np.zeros(RATE), SPEECH]), bitrate_mode="VARIABLE")
    path = write_file("a.mp3", data.replace(b"Xing", b"\0\0\0\0", 1))
    assert abs(probe_audio(path).seconds - (SECONDS + 1)) > 1
    assert vocnb.load_audio(path).seconds == pytest.approx(SECONDS + 1, abs=0.1)
    assert read_seconds(path, max_seconds=SECONDS + 2) == pytest.approx(SECONDS + 1, abs=0.1)


def set_flac_sample_count(data, sample_count):
    return data[:22] + struct.pack(">I", sample_count) + data[26:]


def test_flac_with_understated_length_decodes_to_full_length(write_file):
    path = write_file("a.flac", set_flac_sample_count(encode("flac"), 5000))
    assert len(vocnb.load_audio(path).samples) == len(SPEECH)
    assert read_seconds(path) == pytest.approx(SECONDS)


ID3V1_TAG = b"TAG" + b"title".ljust(125, b"\0")
ID3V2_TAG = b"ID3\3\0\0\0\0\x40\0" + random.Random(0).randbytes(0x40 << 7)  # as with cover art
APE_HEADER = b"APETAGEX" + struct.pack("<4I8x", 2000, 50, 1, 0xA0000000)
APE_FOOTER = b"APETAGEX" + struct.pack("<4I8x", 2000, 50, 1, 0x80000000)
APE_TAG = APE_HEADER + struct.pack("<II", 5, 0) + b"GAIN\0-3 dB" + APE_FOOTER


@pytest.mark.parametrize("tag", [b"", ID3V1_TAG, ID3V2_TAG, APE_TAG + ID3V1_TAG, bytes(700)], ids=len)
def test_concatenated_mp3_files_decode_whole(write_file, tag):
    assert_holds_speech(vocnb.load_audio(write_file("a.mp3", encode("mp3") + tag)).samples)
    assert_holds_speech(vocnb.load_audio(write_file("b.mp3", 2 * (encode("mp3") + tag))).samples, 2)


def test_g721_wav_is_rejected(write_file):
    path = write_file("a.wav", encode_with_libsndfile("wav", subtype="G721_32"))
    with pytest.raises(VocnbError, match=r"a\.wav: is G\.721"):
        vocnb.load_audio(path)


def test_mp3_with_trailing_bytes_decodes_whole(write_file):
    assert_holds_speech(vocnb.load_audio(write_file("a.mp3", encode("mp3") + 40 * b"Downloaded from a site. ")).samples)


def test_concatenated_mp3_files_can_differ_in_rate_and_channel_count(write_file):
    second = encode("mp3", vocnb.Audio(SPEECH, RATE).resample(32000).samples.numpy(), 32000, "stereo")
    channels, rate = read_channels(write_file("a.mp3", encode("mp3") + second))
    assert (rate, channels.shape[1]) == (RATE, 1)
    assert_holds_speech(channels[:, 0], 2)


@pytest.mark.parametrize("subtype", ["vorbis", "opus"])
def test_chained_ogg_decodes_whole(write_file, subtype):
    links = [encode_with_libsndfile("ogg", subtype=subtype) for _ in range(3)]
    path = write_file("a.ogg", b"".join(links))
    assert_holds_speech(vocnb.load_audio(path).samples, 3)
    assert read_seconds(path) == pytest.approx(3 * SECONDS, abs=0.1)


@pytest.mark.parametrize("extension", ["wav", "aiff", "flac", "mp3", "opus", "aac", "m4a", "webm", "mkv", "avi"])
@pytest.mark.parametrize("fraction", [0.31, 0.62, 0.93])
def test_truncated_file_is_an_error(write_file, extension, fraction):
    data = encode(extension)
    path = write_file(f"cut.{extension}", data[: int(fraction * len(data))])
    with pytest.raises(VocnbError, match=f"cut.{extension}: "):
        vocnb.load_audio(path)
    with pytest.raises(VocnbError, match=f"cut.{extension}: "):
        list(read_pieces(path))


def test_mp4_with_leading_index_truncated_between_packets_is_an_error(write_file):
    path = write_file("cut.mp4", encode("mp4", piped=True))
    with av.open(path) as container:
        offsets = [packet.pos for packet in container.demux(audio=0) if packet.size]
    os.truncate(path, offsets[-5])
    with pytest.raises(VocnbError, match=r"cut\.mp4: "):
        vocnb.load_audio(path)


@pytest.mark.parametrize("extension", ["flac", "mp3", "opus", "m4a", "webm", "mkv"])
def test_damage_inside_a_file_is_an_error(write_file, extension):
    data = bytearray(encode(extension))
    start = len(data) * 2 // 5
    data[start : start + len(data) // 8] = bytes(len(data) // 8)
    with pytest.raises(VocnbError, match=f"damaged.{extension}: "):
        vocnb.load_audio(write_file(f"damaged.{extension}", data))


@pytest.mark.parametrize("extension", ["wav", "aiff", "m4a"])
def test_concatenated_containers_are_an_error(write_file, extension):
    with pytest.raises(VocnbError, match="bytes after the samples"):
        vocnb.load_audio(write_file(f"a.{extension}", 2 * encode(extension)))


@pytest.mark.parametrize("data_size", [0, 0x7FFFF000, 2 * len(SPEECH) + 44])
def test_wav_with_inexact_size_decodes_to_full_length(write_file, data_size):
    data = bytearray(encode_with_libsndfile("wav"))
    struct.pack_into("<I", data, 4, data_size + 36)
    struct.pack_into("<I", data, 40, data_size)
    assert len(vocnb.load_audio(write_file("a.wav", data)).samples) == len(SPEECH)


def test_wav_with_undeclared_samples_is_an_error_but_metadata_is_not(write_file):
    data = encode_with_libsndfile("wav")
    with pytest.raises(VocnbError, match="bytes after the samples"):
        vocnb.load_audio(write_file("a.wav", data[:40] + struct.pack("<I", 96000) + data[44:]))
    for metadata in ID3V2_TAG, b"id3 " + struct.pack("<I", len(ID3V2_TAG)) + ID3V2_TAG:
        assert len(vocnb.load_audio(write_file("a.wav", data + metadata)).samples) == len(SPEECH)


@pytest.mark.parametrize(
    ("format", "subtype", "channel_count"),
    [
        ("wav", "pcm_u8", 1),
        ("wav", "pcm_32", 12),
        ("wav", "double", 3),
        ("wav", "ulaw", 1),
        ("rf64", "pcm_24", 2),
        ("w64", "pcm_16", 2),
        ("caf", "pcm_16", 2),
        ("au", "alaw", 1),
        ("nist", "pcm_16", 2),
        ("flac", "pcm_24", 8),
    ],
)
def test_lossless_samples_equal_those_of_libsndfile(write_file, format, subtype, channel_count):
    noise = np.random.default_rng(0).uniform(-1, 1, (9001, channel_count))
    path = write_file("a", encode_with_libsndfile(format, noise, subtype=subtype))
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0]
    np.testing.assert_array_equal(read_channels(path)[0], expected)
    np.testing.assert_array_equal(read_channels(path, (0.1, -1))[0], expected[4800:])
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(VocnbError, match=r"damaged|truncated"):
        read_channels(path)


@pytest.mark.parametrize(
    ("extension", "piped"), [(name, False) for name in ("wav", "flac", "mp3", "opus", "m4a", "mkv")] + [("flac", True)]
)
def test_spans_equal_slices_of_the_whole_file(write_file, extension, piped):
    path = write_file(f"a.{extension}", encode(extension, piped=piped))
    whole, _ = read_channels(path)
    generator = random.Random(0)
    ranges = [sorted(generator.sample(range(len(whole)), 2)) for _ in range(20)]
    ranges += [(0, 10), (1, 2), (len(whole) - 1, len(whole) + 100)]

    def check_span(start, stop):
        assert torch.equal(read_channels(path, (start / RATE, stop / RATE))[0], whole[start:stop])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check_span, *zip(*ranges, strict=True)))
    assert torch.equal(read_channels(path, (1, -1))[0], whole[RATE:])
    for span in (2, 4), (5, 6), (5, -1):
        with pytest.raises(VocnbError, match="ends before its segment"):
            read_channels(path, span)


def test_spans_of_a_lossy_file_decode_it_once(write_file, monkeypatch):
    path = write_file("a.mp3", encode("mp3"))
    decoded_paths = []
    decode_file = spans.decode_file
    monkeypatch.setattr(spans, "decode_file", lambda path: decoded_paths.append(path) or decode_file(path))
    for start in 2.5, 0.5, 1.5, 1.0:
        read_channels(path, (start, start + 0.3))
    assert len(decoded_paths) == 1


def test_every_span_that_reaches_a_truncation_is_an_error(write_file):
    data = encode("mp3")
    path = write_file("cut.mp3", data[: len(data) // 2])
    for _ in range(2):
        with pytest.raises(VocnbError, match=r"cut\.mp3: is "):
            read_channels(path, (1, -1))


@pytest.mark.parametrize("declared_sample_count", [0, 5000])
def test_long_file_with_wrong_header_is_rejected_in_bounded_memory(write_file, monkeypatch, declared_sample_count):
    data = encode_with_libsndfile("flac", np.zeros(2**24, np.int16))
    path = write_file("long.flac", set_flac_sample_count(data, declared_sample_count))
    monkeypatch.setattr(audio_module, "MOST_SAMPLES", 2**23)
    monkeypatch.setattr(audio_module, "_MAX_UNCHECKED_SAMPLES", 2**18)
    tracemalloc.start()
    try:
        with pytest.raises(VocnbError, match=r"long\.flac: lasts at least"):
            vocnb.load_audio(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23  # a quarter of the bytes that the limit allows
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.wav", "ffconcat version 1.0\nfile other.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_does_not_open_the_file_it_names(write_file, name, text):
    write_file("other.mp3", encode("mp3"))
    playlist = write_file(name, text.encode())
    with av.open(playlist) as container:  # as FFmpeg does by default
        assert container.streams.audio
    with pytest.raises(VocnbError, match="is not audio"):
        vocnb.load_audio(playlist)


def test_file_name_is_never_a_protocol(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "concat:a.wav", "12:30 100%d.wav", os.fsdecode(b"caf\xe9.wav"):
        write_file(name, encode("wav"))
        assert vocnb.load_audio(name).seconds == SECONDS


def test_tag_that_is_not_utf8_is_readable(write_file):
    chunk = b"LIST" + struct.pack("<I", 18) + b"INFOINAM" + struct.pack("<I", 6) + b"caf\xe9\0\0"
    assert not probe_audio(write_file("a.wav", encode_with_libsndfile("wav") + chunk)).generated


def test_directory_search_reports_what_it_skips(write_file, tmp_path, caplog):
    expected = [
        write_file("damaged.mp4", encode("mp4")[:5000]),
        write_file("download.bin", ID3V2_TAG + encode_with_libsndfile("mp3")),
        write_file("phone.MOV", encode("mov")),
    ]
    silent_video = write_file("timelapse.mp4", encode("mp4", None))
    write_file(".hidden.wav", encode("wav"))
    write_file("pitch.dat", SPEECH.tobytes())
    write_file("script.ts", b"export const rate = 48000;\n" * 100)
    assert find_files(tmp_path) == expected
    assert all(name in caplog.text for name in ("timelapse.mp4", ".hidden.wav", "download.bin"))
    with pytest.raises(VocnbError, match=r"timelapse\.mp4: has no audio stream"):
        vocnb.load_audio(silent_video)
