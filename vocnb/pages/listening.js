// Runs the listening test described in #test. Text only ever reaches the page through textContent.
"use strict";
const test = JSON.parse(document.getElementById("test").textContent);
const main = document.querySelector("main");
const player = new Audio();
const CHOICES = {
  mos: [[1, "Bad"], [2, "Poor"], [3, "Fair"], [4, "Good"], [5, "Excellent"]],
  ab: [[1, "A"], [0.5, "No preference"], [0, "B"]],
};
const BANDS = ["Bad", "Poor", "Fair", "Good", "Excellent", "Excellent"];
let keys = {};

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shuffled(items) {
  return items.map((item) => [Math.random(), item]).sort((a, b) => a[0] - b[0]).map((pair) => pair[1]);
}

function fresh() {
  const trials = shuffled(test.trials).map((trial) => ({ ...trial, clips: shuffled(trial.clips), scores: [], heard: [] }));
  return { rater: "", session: String(crypto.getRandomValues(new Uint32Array(2))), at: -1, trials };
}

// All tabs share one state in localStorage. If the browser denies storage, the state lives only in this tab.
let state = fresh();
let lastStoredJson = null;
let isStored = true;

// Adopts the stored state if another tab has changed it, and returns whether it did.
function loadState() {
  try {
    const json = localStorage.getItem(test.id);
    if (json === null || json === lastStoredJson) return false;
    state = JSON.parse(json);
    lastStoredJson = json;
    return true;
  } catch {
    return false;
  }
}

function saveState() {
  try {
    const json = JSON.stringify(state);
    localStorage.setItem(test.id, json);
    lastStoredJson = json;
    isStored = true;
  } catch {
    isStored = false;
  }
}

// Applies `change` to the latest stored state, so that a tab that missed a storage event overwrites no answers.
function updateState(change) {
  const { at, session } = state;
  const wasStale = loadState();
  if (state.session === session) {
    change(state.trials[at]);
    state.revision = (state.revision ?? 0) + 1;
    saveState();
  }
  if (wasStale) draw();
}

function go(step) {
  const index = Math.max(-1, state.at + step);
  updateState(() => { state.at = index; });
  draw();
}

function markHeard(clip) {
  updateState((trial) => { if (!trial.heard.includes(clip)) trial.heard.push(clip); });
}

function playButton(trial, clip, label, key, then = () => {}) {
  const button = make("button", { className: trial.heard.includes(clip) ? "heard" : "" }, `▶ ${label}`);
  button.onclick = keys[key] = () => {
    for (const other of main.querySelectorAll("[aria-pressed]")) other.removeAttribute("aria-pressed");
    button.setAttribute("aria-pressed", "true");
    player.src = test.audio[clip];
    player.onended = () => button.removeAttribute("aria-pressed");
    player.onplaying = () => { markHeard(clip); button.className = "heard"; };
    player.play().catch(() => {});  // it is interrupted when another clip is chosen
    then();
  };
  return button;
}

function choices(trial) {
  const labels = CHOICES[test.kind].map(([value, text], n) => {
    const input = make("input", { type: "radio", name: "score", checked: trial.scores[0] === value });
    input.onchange = () => updateState((latest) => { latest.scores = test.kind === "ab" ? [value, 1 - value] : [value]; });
    keys[n + 1] = () => input.click();
    return make("label", {}, input, " ", make("kbd", {}, n + 1), ` ${text}`);
  });
  return make("fieldset", { ariaLabel: test.question }, ...labels);
}

function slider(trial, n, letter) {
  const input = make("input", { type: "range", min: 0, max: 100, value: trial.scores[n] ?? 50, ariaLabel: `Score of ${letter}` });
  const output = make("output");
  const show = () => { output.textContent = trial.scores[n] == null ? "not rated" : `${input.value} ${BANDS[Math.floor(input.value / 20)]}`; };
  input.oninput = input.onclick = () => {
    updateState((latest) => { latest.scores[n] = Number(input.value); });
    show();
  };
  show();
  return [input, output];
}

function trialView(trial) {
  const mushra = test.kind === "mushra", message = make("p", { id: "message", role: "alert" });
  const rows = trial.clips.map((clip, n) => {
    const letter = String.fromCharCode(65 + n), scale = mushra ? slider(trial, n, letter) : [];
    const [label, key] = test.kind === "mos" ? ["Play", " "] : [letter, letter.toLowerCase()];
    return make("div", { className: "row" }, playButton(trial, clip, label, key, () => scale[0]?.focus()), ...scale);
  });
  if (mushra) rows.unshift(make("div", { className: "row" }, playButton(trial, trial.reference, "Reference", "r")));
  keys.enter = () => {
    if (!trial.clips.every((clip) => trial.heard.includes(clip))) message.textContent = "Play every clip first.";
    else if (!trial.clips.every((_, n) => trial.scores[n] != null)) message.textContent = "Give every score first.";
    else go(1);
  };
  keys.backspace = () => go(-1);
  const help = {
    mos: "Space plays. 1 to 5 rate.",
    ab: "A and B play. 1 to 3 choose.",
    mushra: "R plays the reference. A letter plays its clip; then the arrows, Page Up, Page Down, Home and End rate it.",
  };
  return [
    make("progress", { max: state.trials.length, value: state.at, ariaLabel: "Progress" }),
    make("h2", { tabIndex: -1 }, `${state.at + 1} of ${state.trials.length}. ${test.question}`),
    ...rows, mushra ? "" : choices(trial), message,
    make("div", { className: "row" }, make("button", { onclick: keys.backspace }, "Back"), make("button", { onclick: keys.enter }, "Next")),
    make("p", { className: "keys" }, `${help[test.kind]} Enter goes on. Backspace goes back.`),
  ];
}

function startView() {
  const name = make("input", { type: "text", value: state.rater, maxLength: 80 });
  name.oninput = () => updateState(() => { state.rater = name.value.trim(); });
  keys.enter = () => go(1);
  return [
    make("p", {}, `There are ${state.trials.length} trials. Use headphones, in a quiet place, and keep the volume as it is.`),
    make("p", {}, "Nothing is sent anywhere. At the end you download your answers, and return them yourself."),
    isStored ? "" : make("p", {}, "This browser does not let the page store your progress. Finish the test in this tab, without reloading."),
    make("div", { className: "row" }, make("label", {}, "Your name or code (optional) ", name), make("button", { onclick: keys.enter }, "Start")),
  ];
}

function endView() {
  keys.enter = () => {
    if (loadState()) return draw();
    const { rater, session, revision } = state;
    const trials = state.trials.map(({ clips, scores }) => ({ clips, scores }));
    const file = new Blob([JSON.stringify({ test: test.id, rater, session, revision, trials })], { type: "application/json" });
    make("a", { href: URL.createObjectURL(file), download: `answers-${state.session.replace(",", "-")}.json` }).click();
  };
  keys.backspace = () => go(-1);
  const again = () => { if (confirm("Erase these answers from this browser?")) { updateState(() => { state = fresh(); }); draw(); } };
  return [
    make("h2", { tabIndex: -1 }, "Thank you. Download your answers, and send them back."),
    make("div", { className: "row" }, make("button", { onclick: keys.enter }, "Download"), make("button", { onclick: again }, "Next rater")),
    make("p", { className: "keys" }, "Enter downloads. Backspace goes back."),
  ];
}

function draw() {
  player.pause();
  keys = {};
  main.replaceChildren(...(state.at < 0 ? startView() : state.at < state.trials.length ? trialView(state.trials[state.at]) : endView()));
  main.querySelector("h2, input").focus();
}

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase(), tabbedTo = event.target.matches("button:focus-visible") && (key === "enter" || key === " ");
  if (!keys[key] || tabbedTo || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  keys[key]();
});
main.addEventListener("mousedown", (event) => { if (event.target.matches("button")) event.preventDefault(); });  // keeps Enter for Next
window.addEventListener("storage", () => { if (loadState()) draw(); });
if (!loadState()) saveState();
draw();
