// The labelling loop. A pair leaves the screen only once the server has its vote on disk.

import { showAgreement } from "./agreement.js";
import { setInstructions, showInstructions } from "./instructions.js";
import { Player } from "./player.js";
import { Refusal, call, clearWarnings, fetchSheet, persist, session, sleep } from "./server.js";

const GLANCE_MILLISECONDS = 250; // a vote sooner than this is a double press, not a judgement
const NOTICE_MILLISECONDS = 1000;
const RENEW_MILLISECONDS = 5000; // the server keeps a page's pairs for it four times as long
const IDLE_MILLISECONDS = 20_000; // besides the time to watch the clips twice
const NO_SUCH_FRAMES = [400, 404];
const SAVED = { left: "left is better", right: "right is better", tie: "equally good", skip: "can’t tell" };

const $ = (selector) => document.querySelector(selector);
const choiceButtons = document.querySelectorAll("[data-choice]");
const unplayable = new Set();
const standing = new Set(); // the queries whose votes cannot be undone

let pairs = []; // the first is on screen, or loading
let shown = null;
let shownAt = 0;
let replacedAt = -Infinity;
let activeAt = 0;
let downloads = Promise.resolve();
let lastVoted = null;
let saving = false;
let refreshes = 0;
let player;

// One pair after another, so that the one on screen comes first. They are decoded only when shown.
function preload(pair) {
  const blobs = downloads.then(() => Promise.all([pair.left, pair.right].map((clip) => fetchSheet(clip).catch(() => null))));
  downloads = blobs;
  return { ...pair, blobs };
}

async function decode(clip, blob) {
  try {
    blob ??= await fetchSheet(clip);
  } catch (error) {
    if (!(error instanceof Refusal && NO_SUCH_FRAMES.includes(error.status))) throw error;
  }
  const image = blob && (await createImageBitmap(blob).catch(() => null));
  if (image) return { ...clip, image };
  unplayable.add(clip.id);
  $("#status").textContent = "A clip cannot be shown, so its pairs are passed over.";
  return null;
}

async function showFirst() {
  const pair = pairs[0] ?? null;
  if (pair === shown || pair?.isLoading) return;
  shown = null;
  delete $("#pair").dataset.query;
  player.show([]);
  updateButtons();
  if (!pair) return;
  pair.isLoading = true;
  const blobs = await pair.blobs;
  const load = () => Promise.all([pair.left, pair.right].map((clip, side) => decode(clip, blobs[side])));
  const sheets = await persist("The clips did not load", load);
  pair.isLoading = false;
  if (pair !== pairs[0] || !sheets) return;
  if (sheets.includes(null)) {
    pairs.shift();
    return refresh();
  }
  shown = pair;
  shownAt = activeAt = performance.now();
  $("#pair").hidden = false;
  $("#pair").dataset.query = pair.query;
  player.show(sheets);
  updateButtons();
}

async function refresh() {
  if (session.isStale || saving) return;
  const ticket = ++refreshes;
  const ask = () => ticket === refreshes && call("next", { held: pairs.map((pair) => pair.query), unplayable: [...unplayable], standing: [...standing] });
  const offer = await persist("No pairs came", ask);
  if (ticket !== refreshes) return; // a later vote has made it stale
  if (offer) accept(offer);
  if (pairs.length > 0) return;
  await sleep();
  if (ticket === refreshes) refresh();
}

function accept(offer) {
  if (offer.dropped.includes(pairs[0]?.query) && (shown || pairs[0].isUndone)) {
    $("#status").textContent = "Others have that pair, so here is the next.";
    replacedAt = performance.now();
  }
  pairs = [...pairs.filter((pair) => !offer.dropped.includes(pair.query)), ...offer.pairs.map(preload)];
  lastVoted = offer.last;
  showProgress(offer);
  updateButtons();
  showFirst();
}

function showProgress({ done, remaining, unshown }) {
  const total = done + Math.max(remaining, pairs.length);
  Object.assign($("#bar"), { max: total || 1, value: done });
  $("#progress").textContent = `${done} of ${total} labelled`;
  $("#outlook").textContent = remaining
    ? "Your votes are saved. Others are labelling the last pairs; any that they leave will appear here."
    : "Your votes are saved. New pairs will appear here as they are added.";
  $("#unshown").textContent = unshown
    ? `${unshown} ${unshown === 1 ? "pair" : "pairs"} cannot be shown, because a clip has no frames or is damaged. Please tell whoever runs this study.`
    : "";
  $("#waiting").hidden = pairs.length > 0;
  $("#pair").hidden = pairs.length === 0;
}

// An idle page stops asking, and so its pairs go to others.
function renew() {
  const watching = (2000 * player.length) / (player.fps * player.speed);
  if (pairs.length > 0 && !document.hidden && performance.now() - activeAt < IDLE_MILLISECONDS + watching) refresh();
}

function stop() {
  refreshes++;
  pairs = [];
  lastVoted = null;
  $("#pair").hidden = $("#waiting").hidden = true;
  showFirst();
  updateButtons();
}

async function save(failure, route, body, onSaved) {
  saving = true;
  refreshes++;
  updateButtons();
  clearWarnings();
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
  if (performance.now() - replacedAt < NOTICE_MILLISECONDS) return; // it was meant for the pair before
  const { query, turn, left, right } = shown;
  const button = $(`[data-choice=${choice}]`);
  button.classList.add("chosen");
  await save("Your vote is not saved", "vote", { left: left.id, right: right.id, choice, turn, stamps: [left.stamp, right.stamp] }, (reply) => {
    pairs.shift();
    if (reply.full) return "Not needed: others had just finished that pair.";
    if (reply.late) return "Not saved: it was undone in another tab.";
    lastVoted = { query, turn };
    const isStacked = $(".stacked").offsetParent !== null;
    const saved = isStacked ? SAVED[choice].replace("left", "top").replace("right", "bottom") : SAVED[choice];
    return reply.kept ? `Saved: ${saved}.` : "You had already voted on that pair. The first vote stands.";
  });
  setTimeout(() => button.classList.remove("chosen"), 150);
}

function undo() {
  if (saving || lastVoted === null) return;
  const { query, turn } = lastVoted;
  save("Your undo is not saved", "undo", { query, turn, unplayable: [...unplayable] }, (reply) => {
    lastVoted = null;
    if (reply.stands) {
      standing.add(query);
      return "Not undone: that pair cannot be given to you again.";
    }
    pairs = [{ ...preload(reply), isUndone: true }, ...pairs.filter((other) => other.query !== query)].slice(0, 3);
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

function start(name) {
  session.worker = name;
  sessionStorage.setItem("worker", name); // this tab's, so that two labellers can share a browser
  localStorage.setItem("worker", name);
  Object.assign($("#rename"), { textContent: name, hidden: false });
  $("#reviewing").hidden = true;
  pairs = [];
  lastVoted = null;
  standing.clear();
  showFirst();
  refresh();
  showInstructions();
}

const isResearcher = () => location.hash.startsWith("#review=");

function review() {
  $("#welcome").close();
  $("#reviewing").hidden = session.worker !== null;
  showAgreement();
}

function askName() {
  $("#name").value = session.worker ?? localStorage.getItem("worker") ?? "";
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

let settings;
while (!(settings = await persist("The page did not load", () => call("settings")))) await sleep();
Object.assign(session, { study: settings.study, worker: sessionStorage.getItem("worker"), onStale: stop });
setInstructions(settings.instructions);
player = new Player([$("#left"), $("#right")], settings.fps, updatePlayerControls);

addEventListener("keydown", onKey);
for (const type of ["keydown", "pointerdown", "pointermove"]) addEventListener(type, () => (activeAt = performance.now()));
setInterval(renew, RENEW_MILLISECONDS);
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
$("#rename").onclick = $("#join").onclick = askName;
$("#welcome form").onsubmit = () => start($("#name").value.trim());
$("#welcome").onclose = () => session.worker || isResearcher() || askName();
// The clips were covered until now.
for (const dialog of document.querySelectorAll("dialog")) {
  new MutationObserver(() => (shownAt = performance.now())).observe(dialog, { attributeFilter: ["open"] });
}
addEventListener("hashchange", () => isResearcher() && review());
updateButtons();
if (session.worker) start(session.worker);
if (isResearcher()) review();
else if (!session.worker) askName();
