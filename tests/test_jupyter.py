"""Training in a real Jupyter kernel: widgets, two ranks, and the stop button."""

from collections import Counter

import pytest
from conftest import TESTS
from jupyter_client.manager import start_new_kernel

import vocnb
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
from vocnb.train.run import Run


@pytest.fixture
def kernel():
    manager, client = start_new_kernel()
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_trains_on_two_ranks_shows_its_work_and_saves_when_stopped(kernel, tmp_path):
    manager, client = kernel
    shown, widgets = set(), []

    def watch(message):
        content = message["content"]
        if message["msg_type"] == "display_data":
            shown.update(content["data"])
        if message["msg_type"] == "comm_open":
            widgets.append(content["data"]["state"]["_model_name"])
            if widgets[-1] == "AudioModel" and widgets.count("AudioModel") == 1:
                manager.interrupt_kernel()

    cell = f"""
import vocnb
from vocnb.dsp.examples import DEMO_CORPUS
learn = vocnb.learner("fregrad", DEMO_CORPUS, "tiny", {str(tmp_path)!r}, device="cpu", devices=2, validate_every=10)
learn.dls.show_batch(); learn.fit_steps(10**6)
"""
    reply = client.execute_interactive(cell, output_hook=watch, timeout=180)["content"]
    assert reply["ename"] == "KeyboardInterrupt", reply
    assert {"image/png", "text/html", "application/vnd.jupyter.widget-view+json"} <= shown
    assert {"FloatProgressModel", "ImageModel", "AudioModel"} <= set(widgets)
    assert max(Run(tmp_path).checkpoints()) > 10


def count_outputs(client, cell):
    "Run `cell`, and count the widgets, images and audio players that it displays."
    counts = Counter()

    def record_output(message):
        data = message["content"]["data"] if message["msg_type"] in ("display_data", "execute_result") else {}
        is_panel = data.get("text/plain", "").startswith("Panel(")  # progress bars are widgets too
        counts["widget"] += is_panel and "application/vnd.jupyter.widget-view+json" in data
        counts["image"] += "image/png" in data
        counts["audio"] += "<audio" in data.get("text/html", "")

    reply = client.execute_interactive(cell, output_hook=record_output, timeout=180)["content"]
    assert reply["status"] == "ok", reply
    return dict(+counts)


def test_widgets_and_show_methods_display_once_anywhere_in_a_cell(kernel):
    _, client = kernel
    setup_cell = f"""
import vocnb
from vocnb.dsp.examples import DEMO_CORPUS, example_speech
speech = example_speech(0.5)
learn = vocnb.learner("fregrad", DEMO_CORPUS, "tiny", device="cpu", sample_seconds=0.2)
converter = vocnb.load({str(TESTS / "format-1-gans/vec2wav")!r})
"""
    count_outputs(client, setup_cell)
    expected_counts = {
        "vocnb.browse(DEMO_CORPUS)": dict(widget=1),
        "vocnb.ab(speech, speech)": dict(widget=1),
        "vocnb.denoising(learn.vocoder(), speech, steps=2)": dict(widget=1),
        "vocnb.desk(converter, example_speech())": dict(widget=1),
        "learn.dls.show_batch(max_n=2)": dict(image=1, audio=2),
        "learn.show_results()": dict(image=1, audio=2),
    }
    for call, expected in expected_counts.items():
        assert count_outputs(client, f"{call}\npass") == expected, call
        assert count_outputs(client, call) == expected, call
    assert count_outputs(client, "panel = vocnb.ab(speech, speech)\nassert panel.controls") == dict(widget=1)
    assert count_outputs(client, "panel") == dict(widget=1)
    assert count_outputs(client, "display(vocnb.ab(speech, speech))") == dict(widget=1)


def test_widgets_print_nothing_outside_a_notebook(capsys):
    vocnb.browse(DEMO_CORPUS)
    vocnb.ab(example_speech(0.5), example_speech(0.5))
    assert capsys.readouterr().out == ""
