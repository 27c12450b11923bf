"""The README's shell block and then its Jupyter block, from the README's own text, on real speech."""

import json
import os
import re
import shutil
import subprocess

import torch
from conftest import BIN, TESTS
from jupyter_client.manager import start_new_kernel

import vocnb

README = (TESTS.parent / "README.md").read_text("utf-8")
WIDGET = "application/vnd.jupyter.widget-view+json"


def get_code_block(language, first_word):
    (block,) = re.findall(rf"``` ?{language}\n({first_word} .*?)```", README, re.S)
    return block


def create_inputs(directory, speech):
    "Create the files that the README names."
    (directory / "my-recordings").symlink_to(speech / "lj")
    for speaker in "1089", "121":
        shutil.copytree(speech / "multi" / speaker, directory / "many-speakers" / speaker)
    clips = [vocnb.load_audio(speech / f"lj/wavs/LJ001-{number:04}.flac") for number in (2, 8, 13)]
    for name, clip in zip(("clip", "source", "target"), clips, strict=True):
        clip.save(directory / f"{name}.wav")
    pause = torch.zeros(2 * clips[0].rate)
    recording = torch.cat([part for clip in clips for part in (clip.samples, pause)])
    vocnb.Audio(recording, clips[0].rate).save(directory / "long-recording.wav")


def run_shell_block(directory):
    script = get_code_block("sh", "vocnb").replace("vocnb train ", "vocnb train --steps 2 ")
    # The default extractor, WavLM, cannot be downloaded everywhere that the tests run.
    script = script.replace("many-speakers", "many-speakers --set extractor=mel")
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-ec", script], cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_jupyter_block(directory):
    "Run the block as one cell, and return the type of each output that it displays, other than progress bars."
    output_types = []
    widget_states = {}

    def is_progress_bar(model_id):
        children = (widget_states[name.removeprefix("IPY_MODEL_")] for name in widget_states[model_id]["children"])
        return any(child["_model_name"] == "FloatProgressModel" for child in children)

    def record_output(message):
        if message["msg_type"] == "comm_open":
            widget_states[message["content"]["comm_id"]] = message["content"]["data"]["state"]
        elif message["msg_type"] in ("display_data", "execute_result"):
            data = message["content"]["data"]
            if WIDGET in data:
                if not is_progress_bar(data[WIDGET]["model_id"]):
                    output_types.append("widget")
            elif "image/png" in data:
                output_types.append("figure")
            elif "<audio" in data.get("text/html", ""):
                output_types.append("audio")

    cell = re.sub(r"fit_steps\(\d+\)", "fit_steps(2)", get_code_block("python", "import"))
    manager, client = start_new_kernel(cwd=directory)
    try:
        reply = client.execute_interactive(cell, output_hook=record_output, timeout=600)["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["status"] == "ok", reply
    return output_types


def test_readme_blocks_run_in_order_and_show_every_output(speech, tmp_path):
    create_inputs(tmp_path, speech)

    stdout = run_shell_block(tmp_path)
    assert "169 train, 12 valid" in stdout
    valid_ids = (speech / "lj/valid.txt").read_text().split()
    assert sorted(path.stem for path in (tmp_path / "generated").iterdir()) == sorted(valid_ids)
    assert re.search(r"generated\W+12\b", stdout) and "griffin-lim" in stdout and "training clips" not in stdout
    assert len(json.loads((tmp_path / "test.key.json").read_text("utf-8"))["clips"]) == 2 * len(valid_ids)
    for name in "heard/clip.wav", "converted.wav", "me.wav":
        assert vocnb.load_audio(tmp_path / name).seconds > 0.5

    output_types = " ".join(run_jupyter_block(tmp_path))
    expected_by_call = {
        "browse": "widget",
        "show_batch": "figure( audio)+",
        "fit_steps": "widget",
        "show_results": "figure( audio)+",
        "ab": "widget",
        "say": "audio",
    }
    assert re.fullmatch(" ".join(expected_by_call.values()), output_types), output_types
