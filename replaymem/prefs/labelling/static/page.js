// The labelling loop. A pair leaves the screen only once the server has its vote on disk.

import { Player, loadSheet } from "./player.js";

const RETRY_MILLISECONDS = 1500;
const GLANCE_MILLISECONDS = 250; // a vote sooner than this is a double press, not a judgement
const SAVED = { left: "left is better", right: "right is better", tie: "equally good", skip: "can’t tell" };

const $ = (selector) => document.querySelector(selector);
const choiceButtons = document.querySelectorAll("[data-choice]");
const sleep = () => new Promise((resolve) => setTimeout(resolve, RETRY_MILLISECONDS));

let worker = sessionStorage.getItem("worker");
let pairs = []; // the first is on screen, or loading
let shown = null;
let shownAt = 0;
let study;
let lastVoted = null;
let saving = false;
let refreshes = 0;
let player;

class Refusal extends Error {}

async function call(route, body) {
  const response = await fetch(`api/${route}`, {
    signal: AbortSignal.timeout(15_000),
    ...(body && {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ study, worker, ...body }),
    }),
  });
  const reply = await response.json();
  if (response.ok) return reply;
  throw new (response.status < 500 ? Refusal : Error)(reply.error);
}

function warn(text) {
  $("#alert").textContent = text;
  $("#alert").hidden = !text;
}

const explain = (error) =>
  error instanceof TypeError || error instanceof DOMException ? "the server does not answer" : error.message;

// Every request can be repeated safely, so this tries until it works or is refused.
async function persist(failure, attempt) {
  for (let failed = false; ; failed = true) {
    try {
      const result = await attempt();
      if (failed) warn("");
      return result;
    } catch (error) {
      const again = !(error instanceof Refusal);
      warn(`${failure}: ${explain(error)}.${again ? " Trying again…" : ""}`);
      if (!again) return null;
      await sleep();
    }
  }
}

function preload(pair) {
  const load = () => Promise.all([pair.left, pair.right].map(loadSheet));
  return { ...pair, sheets: load().catch(() => null), load };
}

async function showFirst() {
  const pair = pairs[0] ?? null;
  if (pair === shown) return;
  shown = null;
  delete $("#pair").dataset.query;
  player.show([]);
  updateButtons();
  if (!pair) return;
  const sheets = (await pair.sheets) ?? (await persist("The clips did not load", pair.load));
  if (pair !== pairs[0] || pair === shown) return;
  shown = pair;
  shownAt = performance.now();
  $("#pair").hidden = false;
  $("#pair").dataset.query = pair.query;
  player.show(sheets);
  updateButtons();
}

async function refresh() {
  const ticket = ++refreshes;
  const held = pairs.map((pair) => pair.query);
  const ask = () => (ticket === refreshes ? call("next", { held }) : null);
  const offer = await persist("No pairs came", ask);
  if (!offer || ticket !== refreshes) return; // a later vote has made it stale
  pairs.push(...offer.pairs.map(preload));
  lastVoted = offer.last;
  const total = offer.done + Math.max(offer.remaining, pairs.length);
  Object.assign($("#bar"), { max: total || 1, value: offer.done });
  $("#progress").textContent = `${offer.done} of ${total} labelled`;
  $("#waiting").hidden = pairs.length > 0;
  $("#pair").hidden = pairs.length === 0;
  updateButtons();
  showFirst();
  if (pairs.length > 0) return;
  await sleep();
  if (ticket === refreshes) refresh();
}

async function save(failure, route, body, onSaved) {
  saving = true;
  refreshes++;
  updateButtons();
  warn("");
  $("#status").textContent = "Saving…";
  const reply = await persist(failure, () => call(route, body));
  $("#status").textContent = reply ? onSaved(reply) : "";
  saving = false;
  showFirst();
  updateButtons();
  refresh();
}

async function vote(choice) {
  if (saving || !shown || performance.now() - shownAt < GLANCE_MILLISECONDS) return;
  const { query, left, right } = shown;
  const button = $(`[data-choice=${choice}]`);
  button.classList.add("chosen");
  await save("Your vote is not saved", "vote", { left: left.id, right: right.id, choice }, (reply) => {
    pairs.shift();
    lastVoted = query;
    return reply.kept ? `Saved: ${SAVED[choice]}.` : "You had already voted on that pair. The first vote stands.";
  });
  setTimeout(() => button.classList.remove("chosen"), 150);
}

function undo() {
  if (saving || lastVoted === null) return;
  save("Your undo is not saved", "undo", { query: lastVoted }, (pair) => {
    pairs = [preload(pair), ...pairs.filter((other) => other.query !== pair.query)].slice(0, 3);
    lastVoted = null;
    $("#waiting").hidden = true;
    return "Undone. Vote on this pair again.";
  });
}

function updateButtons() {
  for (const button of choiceButtons) button.disabled = !shown;
  $("#undo").disabled = lastVoted === null;
  $("#rename").disabled = saving;
}

function updatePlayerControls() {
  Object.assign($("#position"), { max: player.length - 1, value: player.frame });
  $("#pause span").textContent = player.paused ? "Play" : "Pause";
  $("#speed").textContent = `${player.speed}×`;
}

async function showAgreement() {
  const report = await persist("No report came", () => call("workers"));
  if (!report) return;
  const percent = (share) => (share === null ? "–" : `${Math.round(100 * share)}%`);
  const body = $("#agreement tbody");
  body.replaceChildren();
  for (const { worker, simulated, votes, skips, agreement, reliability } of report.workers) {
    const row = body.insertRow();
    const name = simulated && !worker.includes("simulated") ? `${worker} (simulated)` : worker;
    for (const text of [name, votes, skips, percent(agreement), percent(reliability)]) {
      row.insertCell().textContent = text;
    }
  }
  $("#agreement").showModal();
}

function start(name) {
  worker = name;
  sessionStorage.setItem("worker", name); // this tab's, so that two labellers can share a browser
  localStorage.setItem("worker", name);
  $("#rename").textContent = name;
  pairs = [];
  lastVoted = null;
  showFirst();
  refresh();
}

function askName() {
  $("#name").value = worker ?? localStorage.getItem("worker") ?? "";
  $("#welcome").showModal();
  $("#name").select();
}

const ONCE = {
  arrowleft: () => vote("left"),
  arrowright: () => vote("right"),
  arrowup: () => vote("tie"),
  arrowdown: () => vote("skip"),
  z: undo,
  backspace: undo,
  " ": () => player.togglePause(),
  "-": () => player.changeSpeed(-1),
  "+": () => player.changeSpeed(1),
  "=": () => player.changeSpeed(1),
};
const REPEATING = {
  ",": () => player.seek(player.frame - 1),
  ".": () => player.seek(player.frame + 1),
};

function onKey(event) {
  const key = event.key?.toLowerCase();
  const action = ONCE[key] ?? REPEATING[key];
  if (key === "enter" && event.repeat) event.preventDefault(); // it would click a button again
  if (event.target === $("#position") && key.startsWith("arrow")) return;
  if (!action || event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
  event.preventDefault();
  if (!event.repeat || key in REPEATING) action(); // a held key must not vote on pairs unseen
}

const settings = await persist("The page did not load", () => call("settings"));
study = settings.study;
$("#instructions").textContent = settings.instructions;
player = new Player([$("#left"), $("#right")], settings.fps, updatePlayerControls);

addEventListener("keydown", onKey);
addEventListener("beforeunload", (event) => saving && event.preventDefault());
for (const button of choiceButtons) {
  button.onclick = (event) => event.detail < 2 && vote(button.dataset.choice); // nor a double click
}
$("#undo").onclick = (event) => event.detail < 2 && undo();
$("#pause").onclick = ONCE[" "];
$("#slower").onclick = ONCE["-"];
$("#faster").onclick = ONCE["+"];
$("#position").oninput = (event) => player.seek(event.target.valueAsNumber);
$("#position").onpointerup = (event) => event.target.blur(); // gives the arrows back to voting
$("#show-agreement").onclick = showAgreement;
$("#rename").onclick = askName;
$("#welcome form").onsubmit = () => start($("#name").value.trim());
$("#welcome").onclose = () => worker || askName();
updateButtons();
if (worker) start(worker);
else askName();
