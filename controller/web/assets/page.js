// Polls the controller, and says so when it has gone.

import { problemList, show } from "./dom.js";
import { budgetTable, fleetSummary, judgeNodes, nodeTable, runTable, workerSummary } from "./fleet.js";
import { clock, day } from "./format.js";
import { ServiceCard } from "./service.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
// The history is fetched about as often as its plots gain a point.
const HISTORY_FETCHES_PER_SPAN = 1000;
const FILTER_FROM_NODES = 10;

const byId = (id) => document.getElementById(id);
const cards = new Map();
let now = null;
let answeredS = null;
// These are each service's points. They are undefined before the first answer, and null after a failure.
let history;
let historyDueMs = 0;
let hasChosenSpan = false;

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw Object.assign(new Error(path), { status: response.status });
  return response.json();
}

async function poll() {
  try {
    now = await get("page/now");
  } catch (error) {
    showGone(error.status);
    return;
  }
  answeredS = Date.now() / 1000;
  showGone(null);
  if (!hasChosenSpan && now.services.length) {
    hasChosenSpan = true;
    if (Object.values(now.details).every((detail) => detail.interval_s < 3)) byId("span").value = "300";
  }
  showNow();
  if (now.services.length && performance.now() >= historyDueMs) fetchHistory();
}

async function fetchHistory() {
  const spanS = byId("span").value;
  historyDueMs = Infinity;
  const answer = await get(`page/history/${spanS}`).catch(() => null);
  if (spanS !== byId("span").value) return;
  // While the controller is away, the last plots stay.
  if (answer || !document.body.classList.contains("is-gone")) history = answer && new Map(Object.entries(answer));
  const gapS = Math.min(spanS / HISTORY_FETCHES_PER_SPAN, 60);
  historyDueMs = performance.now() + (answer ? 1000 * gapS : 0);
  showPlots();
}

/** Show the banner. `status` is the failed request's: undefined without an answer, null if all is well. */
function showGone(status) {
  const isGone = status !== null;
  const what = { 500: "cannot give its status; see its log", 503: "has stalled" }[status] ?? "does not answer";
  const since = answeredS ? ` This is how things stood on ${day(answeredS)} at ${clock(answeredS)}.` : "";
  const boards = status === 500 ? "" : " Boards that do not hear from it return to their own governor.";
  show(byId("gone"), isGone && `The controller ${what}.${since}${boards}`);
  byId("gone").hidden = !isGone;
  document.body.classList.toggle("is-gone", isGone);
  document.title = isGone ? "No answer · joulepace" : "joulepace";
  byId("pulse").className = `badge ${isGone ? "bad" : "good"}`;
  show(byId("pulse"), isGone ? "no answer" : "live");
}

function showNow() {
  document.querySelector("main").hidden = false;
  const dropped = Object.entries(now.dropped_messages).map(([why, number]) => `${number} ${why}`);
  show(byId("problems"), problemList([...now.problems, ...(dropped.length ? [`dropped messages: ${dropped.join(", ")}`] : [])]));
  const names = now.services.map((service) => service.name);
  // After a restart or a reload, the controller may have other services.
  if (names.join(" ") !== [...cards.keys()].join(" ")) {
    cards.clear();
    for (const name of names) cards.set(name, new ServiceCard(name));
    byId("services").replaceChildren(...[...cards.values()].map((card) => card.element));
    historyDueMs = 0;
  }
  byId("no-service").hidden = names.length > 0;
  byId("span-choice").hidden = !names.length;
  for (const service of now.services) cards.get(service.name).describe(service, now.details[service.name]);
  showPlots();
  showFleet();
}

function showPlots() {
  for (const service of history === undefined ? [] : now.services) {
    const points = history && (history.get(service.name) ?? []);
    cards.get(service.name).plot(service, now.details[service.name], points, now.unix_s, Number(byId("span").value));
  }
}

function showFleet() {
  const nodes = judgeNodes(now);
  const [table, note] = nodeTable(nodes, byId("filter").value);
  byId("filter").hidden = nodes.length < FILTER_FROM_NODES && !byId("filter").value;
  show(byId("summary"), fleetSummary(nodes));
  byId("budgets-section").hidden = !now.budgets.length;
  show(byId("budgets"), budgetTable(now.budgets));
  show(byId("nodes"), table);
  show(byId("nodes-note"), note);
  show(byId("workers"), workerSummary(nodes));
  show(byId("runs"), runTable(now.runs));
}

async function keepPolling() {
  try {
    // A tab that nobody sees costs the controller nothing.
    if (!document.hidden) await poll();
  } finally {
    setTimeout(keepPolling, POLL_MS);
  }
}

byId("span").addEventListener("change", fetchHistory);
byId("filter").addEventListener("input", showFleet);
addEventListener("resize", showPlots);
keepPolling();
