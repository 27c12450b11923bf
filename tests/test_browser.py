"""The listening page and the widgets, in headless Chromium and a real JupyterLab. VOCNB_SCREENSHOTS keeps pictures."""

import json
import os
import secrets
import shutil
import subprocess
import time
from pathlib import Path

import nbformat
import pytest
from conftest import BIN, TESTS
from playwright.sync_api import expect, sync_playwright

import vocnb
from vocnb.dsp.examples import example_speech
from vocnb.lab.demo import page as demo_page

NASTY = "<img src=x onerror=window.ran=1><script>window.ran=1<script> $5 and $6"
QUIET = "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def picture(thing, name):
    if folder := os.environ.get("VOCNB_SCREENSHOTS"):
        thing.screenshot(path=Path(folder, f"{name}.png"))


def opened(browser, file):
    page = browser.new_page(offline=True, viewport=dict(width=900, height=640))
    page.goto(file.as_uri())
    return page


@pytest.fixture
def systems(tmp_path):
    "Their clips differ in length, by which the test's rater can tell them apart."
    for system, seconds in ("good", 1.0), (NASTY, 0.6):
        for name in ("one", NASTY):
            example_speech(seconds).save(tmp_path / system / f"{name}.wav")
    return [tmp_path / "good", tmp_path / NASTY]


def play(page, key, number):
    "Whether the clip is the long one."
    page.keyboard.press(key)
    expect(page.locator("button.heard")).to_have_count(number)
    return page.evaluate("() => player.duration") > 0.8


def mos(page):
    page.keyboard.press("5" if play(page, "Space", 1) else "2")


def ab(page):
    first, _ = play(page, "a", 1), play(page, "b", 2)
    page.keyboard.press("1" if first else "3")


def mushra(page):
    play(page, "r", 1)
    for number, letter in enumerate("abc", 2):
        page.keyboard.press("End" if play(page, letter, number) else "PageDown")


@pytest.mark.parametrize(("rate", "trials", "good", "bad"), [(mos, 4, 5, 2), (ab, 2, 1, 0), (mushra, 2, 100, 40)])
def test_a_listening_test_by_keyboard_and_offline(browser, cli, systems, tmp_path, rate, trials, good, bad):
    file = tmp_path / "test.html"
    assert cli("listen", *systems, "--out", file, "--kind", rate.__name__, "--question", NASTY)[:2] == (0, f"{file}\n")
    page = opened(browser, file)
    page.keyboard.type("=Ann 1")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("Play every clip first.")
    for trial in range(trials):
        page.reload()
        expect(page.locator("h2")).to_have_text(f"{trial + 1} of {trials}. {NASTY}")
        rate(page)
        picture(page, rate.__name__)
        page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    download.value.save_as(tmp_path / "answers" / download.value.suggested_filename)
    assert page.evaluate("() => window.ran") is None

    ratings = vocnb.read_ratings(file, tmp_path / "answers")
    means = ratings.scores.set_index("system")["mean"]
    assert [means[str(each)] for each in systems] == [good, bad] and set(ratings.answers.rater) == {"=Ann 1"}
    assert cli("ratings", file, tmp_path / "answers")[1] == f"{ratings}\n"


@pytest.fixture
def open_tab(browser):
    "Opens a file in a new tab of one browser profile."
    context = browser.new_context(offline=True)

    def open_file(path, init_script=""):
        tab = context.new_page()
        tab.add_init_script(init_script)
        tab.goto(path.as_uri())
        return tab

    yield open_file
    context.close()


def download_answers(tab, output_directory):
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Download").click()
    download.value.save_as(output_directory / download.value.suggested_filename)


@pytest.mark.parametrize("rate", [mos, mushra])
def test_reload_keeps_name_and_answers_of_unfinished_trial(open_tab, systems, tmp_path, rate):
    tab = open_tab(vocnb.listening_test(systems, tmp_path / "test.html", rate.__name__))
    tab.keyboard.type("Ann")
    tab.reload()
    expect(tab.get_by_role("textbox")).to_have_value("Ann")
    tab.keyboard.press("Enter")
    rate(tab)
    read_inputs = "inputs => inputs.map((input) => [input.checked, input.value])"
    expected_inputs = tab.locator("input").evaluate_all(read_inputs)
    tab.reload()
    assert tab.locator("input").evaluate_all(read_inputs) == expected_inputs
    tab.keyboard.press("Enter")
    expect(tab.locator("h2")).to_contain_text("2 of")


BLOCK_STORAGE_EVENTS = "addEventListener('storage', (event) => event.stopImmediatePropagation())"


def test_two_tabs_share_one_set_of_answers(open_tab, systems, tmp_path):
    path = vocnb.listening_test(systems, tmp_path / "test.html")
    tabs = [open_tab(path), open_tab(path)]
    stale_tab = open_tab(path, BLOCK_STORAGE_EVENTS)
    tabs[0].keyboard.press("Enter")
    for trial_index in range(4):
        tab = tabs[trial_index % 2]
        expect(tab.locator("h2")).to_contain_text(f"{trial_index + 1} of 4")
        mos(tab)
        tab.keyboard.press("Enter")

    stale_tab.wait_for_function("() => JSON.parse(localStorage.getItem(test.id)).at === 4")
    stale_tab.keyboard.type("A")  # it still shows the start page
    tabs[0].wait_for_function("() => state.rater === 'A'")
    download_answers(tabs[0], tmp_path / "answers")
    download_answers(stale_tab, tmp_path / "answers")
    ratings = vocnb.read_ratings(path, tmp_path / "answers")
    assert sorted(ratings.answers.score) == [2, 2, 5, 5]
    assert set(ratings.answers.rater) == {"A"}


def test_listening_test_runs_when_storage_is_full(open_tab, systems, tmp_path):
    path = vocnb.listening_test(systems[:1], tmp_path / "test.html", clips=1)
    tab = open_tab(path, "Storage.prototype.setItem = () => { throw new Error('quota exceeded'); }")
    expect(tab.get_by_text("without reloading")).to_be_visible()
    tab.keyboard.press("Enter")
    mos(tab)
    tab.keyboard.press("Enter")
    download_answers(tab, tmp_path / "answers")
    assert list(vocnb.read_ratings(path, tmp_path / "answers").answers.score) == [5]


def test_the_demo_page_keeps_text_as_text(browser, tmp_path):
    (tmp_path / "a.html").write_text(demo_page(NASTY, [NASTY], {NASTY: example_speech(0.5)}, {}), "utf-8")
    page = opened(browser, tmp_path / "a.html")
    expect(page.get_by_text(NASTY)).to_have_count(3)
    expect(page.locator("audio")).to_have_js_property("duration", 0.5)


@pytest.fixture
def lab(tmp_path):
    "The address of a JupyterLab on the loopback, which serves `tmp_path` and looks for no news or updates."
    homes = {f"JUPYTER{name}_DIR": str(tmp_path / f".{name}") for name in ("_RUNTIME", "_CONFIG", "LAB_WORKSPACES")}
    settings = tmp_path / ".settings" / "@jupyterlab"
    for name, values in {
        "apputils-extension/notification": dict(fetchNews="false", checkForUpdates=False),
        "notebook-extension/tracker": dict(windowingMode="none"),
    }.items():
        (settings / name).parent.mkdir(parents=True)
        (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
    homes |= dict(JUPYTERLAB_SETTINGS_DIR=str(settings.parent), JUPYTER_TOKEN=(token := secrets.token_hex()))
    options = "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"
    command = [BIN / "jupyter-lab", *options, "--LabApp.extension_manager=readonly"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | homes, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + 120
            while not (found := [each for each in tmp_path.glob("._RUNTIME/jpserver-*.json") if each.stat().st_size]):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield f"{json.loads(found[0].read_text())['url']}lab/tree/%s?token={token}"
        finally:
            server.terminate()


CELLS = dict(
    corpus="import vocnb\nfrom vocnb.dsp.examples import example_speech\nvocnb.Corpus.open('corpus')",
    browser="vocnb.browse('corpus')",
    training="learn = vocnb.learner('fregrad', 'corpus', 'tiny', 'run', validate_every=10)\nlearn.fit_steps(20)",
    mel="model, speech = learn.vocoder(), example_speech()\nmodel.features(speech)",
    ab=f"vocnb.ab({{{NASTY!r}: speech, 'made': model.resynthesize(speech, steps=4)}})",
    denoising="vocnb.denoising(model, speech, steps=6)",
    speech=f"vocnb.desk(vocnb.load({str(TESTS / 'format-1-styletts2/model')!r}))",
    conversion=f"vocnb.desk(vocnb.load({str(TESTS / 'format-1-gans/vec2wav')!r}), 'corpus')",
    summary="vocnb.summary(model)",
    runs="vocnb.compare_runs('run')",
    scores=f"vocnb.evaluate('corpus', {{{NASTY!r}: 'corpus'}}, metrics=['mel', 'stoi'])",
)


def test_the_widgets_in_jupyterlab(browser, lab, tmp_path):
    for name, seconds in (NASTY, 1), ("plain", 2), ("third", 1.5):
        example_speech(seconds).save(tmp_path / "corpus" / f"{name}.wav")
        (tmp_path / "corpus" / f"{name}.txt").write_text(f"Says {name}")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in CELLS.values()])
    notebook.metadata.kernelspec = dict(name="python3", display_name="Python 3")
    nbformat.write(notebook, tmp_path / "a.ipynb")
    page = browser.new_page(viewport=dict(width=1300, height=1000))
    expect.set_options(timeout=120_000)
    page.goto(lab % "a.ipynb")
    expect(page.get_by_text("| Idle")).to_be_visible()
    page.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells')")
    out = {name: page.locator(".jp-CodeCell .jp-OutputArea").nth(number) for number, name in enumerate(CELLS)}
    expect(out["scores"].or_(page.get_by_text("Traceback")).first).to_contain_text(NASTY)

    def changes(name, action):
        "Do `action`, and see the widget's picture change."
        before = (image := out[name].locator("img")).get_attribute("src")
        action(out[name])
        expect(image).not_to_have_attribute("src", before)

    expect(out["corpus"]).to_contain_text(f"Says {NASTY}")
    for words, seconds in ("plain", 2), ("script", 1):
        out["browser"].locator("input[type=text]").fill(words)
        page.keyboard.press("Enter")
        expect(out["browser"].locator("audio")).to_have_js_property("duration", seconds)
    expect(out["browser"].locator(".widget-html", has_text=f"Says {NASTY}")).to_be_visible()
    expect(out["training"]).to_contain_text("Step 20: validation loss")
    expect(out["training"].locator("audio")).to_have_count(2)
    expect(out["mel"].locator("img")).to_be_visible()
    picture(out["ab"], "ab-widget")
    changes("ab", lambda own: own.locator("select").first.select_option("made"))
    expect(out["ab"]).to_contain_text("differ by 0.00 dB")
    changes("denoising", lambda own: own.locator(".noUi-handle").press("ArrowLeft"))
    changes("denoising", lambda own: own.get_by_role("button", name="high").click())
    expect(out["denoising"]).to_contain_text("Step 5 of 6")
    out["speech"].locator("textarea").fill("Now <b>this</b> costs $5.")
    changes("speech", lambda own: own.get_by_role("button", name="Say").click())
    changes("conversion", lambda own: own.locator("select").first.select_option(index=1))
    expect(out["summary"]).to_contain_text("GFLOP")
    expect(out["runs"]).to_contain_text("2 clips, hash")
    assert page.evaluate("window.ran") is None and not page.locator("mjx-container, .jp-OutputArea b").count()
    for name in set(CELLS) - {"ab"}:
        picture(out[name], name)
