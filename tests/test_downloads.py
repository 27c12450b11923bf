"""Named corpora and hub repositories, from a server on the loopback."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conftest import TESTS, refused

import vocnb
from vocnb.data.named import CORPORA
from vocnb.dsp.examples import DEMO_CORPUS
from vocnb.infer.load import is_repository

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append((self.command, path := self.path.partition("?")[0], self.headers["Range"]))
        if (whole := self.server.files.get(path)) is None:
            return self.send_error(404)
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * self.server.ranges
        if start >= len(whole):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        facts = {
            "Content-Length": len(whole) - start,
            "ETag": hashlib.sha256(whole).hexdigest(),
            "X-Repo-Commit": COMMIT,
        }
        for header in facts.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(whole[start:][: self.server.cuts.pop(0) if self.server.cuts else None])

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("VOCNB_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        own.files, own.asked, own.cuts, own.ranges, own.url = {}, [], [], True, f"http://127.0.0.1:{own.server_port}"
        threading.Thread(target=own.serve_forever, args=(0.01,), daemon=True).start()
        yield own
        own.shutdown()


@pytest.fixture
def archive(server, monkeypatch):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:bz2") as tar:
        for name in ("metadata.csv", "wavs/demo-001.ogg", "wavs/demo-002.ogg"):
            tar.add(DEMO_CORPUS / name, f"LJSpeech-1.1/{name}")
    server.files["/lj"] = data = buffer.getvalue()
    local = replace(CORPORA["ljspeech"], url=f"{server.url}/lj", sha256=hashlib.sha256(data).hexdigest())
    monkeypatch.setitem(CORPORA, "ljspeech", local)
    return data


def test_a_broken_download_goes_on_where_it_stopped(cli, server, archive, tmp_path):
    server.cuts = [1000, 2000, 0]
    status, _, errors = cli("check", "ljspeech")
    assert status == 1 and "the same command goes on" in errors
    status, report, _ = cli("check", "ljspeech")
    assert status == 0 and "2 (1 train, 1 valid)" in report and "LJSpeech" in report
    assert [span for *_, span in server.asked] == [None, "bytes=1000-", "bytes=3000-", "bytes=3000-"]
    assert all(clip.text for clip in vocnb.Corpus.open("ljspeech").clips) and len(server.asked) == 4
    assert not list(tmp_path.glob("cache/corpora/*.download"))


def test_a_server_that_ignores_ranges(server, archive):
    server.cuts, server.ranges = [1000], False
    assert len(vocnb.Corpus.open("ljspeech").clips) == 2


def test_a_wrong_checksum_leaves_nothing(server, archive):
    server.files["/lj"] = archive[:-1] + b"?"
    with pytest.raises(vocnb.VocnbError, match="wrong checksum"):
        vocnb.Corpus.open("ljspeech")
    server.files["/lj"] = archive
    assert len(vocnb.Corpus.open("ljspeech").clips) == 2


def test_the_users_own_paths_come_first(cli, server, archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("ljspeech", "runs"):
        os.mkdir(folder)
    refused(cli("check", "ljspeech"), "has no audio")
    assert not server.asked and is_repository("owner/name@v1")
    assert not any(map(is_repository, ["runs/typo", "./a", "a/b/c", "models/weights.pt", "~/a", tmp_path / "a"]))


SCRIPT = """
import vocnb
for name in "me/vocoder", "me/run", "me/foreign", "me/absent":
    try:
        print(vocnb.load(name).system)
    except vocnb.VocnbError as error:
        print(error)
"""


def test_models_load_from_a_hub(server, tmp_path):
    model = {file.name: file.read_bytes() for file in (TESTS / "format-1/model").iterdir()}
    repositories = dict(
        vocoder=model,
        run={f"model/{name}": data for name, data in model.items()} | {"checkpoints/step-1.pt": b"large"},
        foreign={"config.json": b'{"model_type": "bert"}', "model.safetensors": b"large"},
    )
    for name, files in repositories.items():
        server.files |= {f"/me/{name}/resolve/{COMMIT}/{file}": data for file, data in files.items()}
        facts = dict(id=f"me/{name}", sha=COMMIT, siblings=[dict(rfilename=file) for file in files])
        tree = [dict(type="file", path=file, size=len(data), oid=COMMIT) for file, data in files.items()]
        server.files[f"/api/models/me/{name}/revision/main"] = json.dumps(facts).encode()
        server.files[f"/api/models/me/{name}/tree/{COMMIT}"] = json.dumps(tree).encode()
    hub = dict(HF_ENDPOINT=server.url, HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path / "hub"), HF_TOKEN="")
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | hub, cwd=tmp_path, capture_output=True, text=True
    )
    vocoder, run, foreign, absent = done.stdout.splitlines()
    assert vocoder == run == "fregrad" and "holds no vocnb model" in foreign and "is not a path here" in absent
    assert b"large" not in [server.files.get(path) for _, path, _ in server.asked]
