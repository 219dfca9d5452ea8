// Shows the nodes, their workers, and the runs that the controller holds.

import { badge, html, table } from "./dom.js";
import { count, figure, joules, mhz, percent } from "./format.js";

// A larger table would make the browser slow. The filter finds the others.
const MAX_ROWS = 250;
const URGENCY = { bad: 0, warn: 1, good: 2, quiet: 2 };
const RUN_TONES = { waiting: "warn", running: "good", done: "quiet", failed: "bad" };

/** Return the nodes with a `state` and a `tone` each, those in trouble first. */
export function judgeNodes(now) {
  const parked = new Map(now.services.flatMap((service) => Object.entries(service.parked)));
  const judge = (node) => {
    if (parked.has(node.name)) return { state: `parked: ${parked.get(node.name)}`, tone: "quiet" };
    if (!node.online) return { state: "offline", tone: "bad" };
    if (node.throttled) return { state: "throttled", tone: "warn" };
    return { state: node.leased ? "governed" : "online", tone: node.problems.length ? "warn" : "good" };
  };
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  return now.nodes
    .map((node) => ({ ...node, ...judge(node) }))
    .sort((a, b) => URGENCY[a.tone] - URGENCY[b.tone] || byName(a.name, b.name));
}

export function fleetSummary(nodes) {
  if (!nodes.length) return "no nodes";
  const online = nodes.filter((node) => node.online);
  const parts = [`${online.length} of ${count(nodes.length, "node")} online`];
  const throttled = nodes.filter((node) => node.throttled).length;
  if (throttled) parts.push(`${throttled} throttled`);
  const troubled = nodes.filter((node) => node.problems.length).length;
  if (troubled) parts.push(`${troubled} with problems`);
  for (const basis of ["measured", "modelled"]) {
    const metered = online.filter((node) => node.basis === basis && node.power_w !== null);
    const share = metered.length < online.length ? ` on ${count(metered.length, "node")}` : "";
    if (metered.length) parts.push(`${figure(sum(metered, "power_w"), "W")} ${basis}${share}`);
  }
  return parts.join(" · ");
}

/** Return the table, or false if it has no rows, and a note on what is not in it. */
export function nodeTable(nodes, filter) {
  const word = filter.trim().toLowerCase();
  const found = nodes.filter((node) => `${node.name} ${node.services.join(" ")} ${node.state}`.toLowerCase().includes(word));
  if (!found.length) return [false, nodes.length ? "No node matches." : "No agent has joined yet."];
  const headings = ["Node", "State", "Temp.", "MHz", "Busy", "Power", "Energy", "Basis", "Workers", "Service", "Board"];
  const note = found.length > MAX_ROWS ? `These are the first ${MAX_ROWS} of ${found.length}, with those in trouble first.` : "";
  return [table(headings, found.slice(0, MAX_ROWS).map(nodeRow)), note];
}

function nodeRow(node) {
  const wanted = () => (node.follows_rule ? "its rule allows more" : `asked: ${perCluster(node.asked_khz, mhz)}`);
  const asked = node.throttled && html("span", { class: "warn" }, ` (${wanted()})`);
  const gap = node.gap_s >= 1 && html("span", { class: "warn" }, ` (${Math.round(node.gap_s)} s missing)`);
  const cells = [
    node.name,
    html("span", { title: node.reason }, badge(node.state, node.tone)),
    figure(node.temperature_c && Math.round(node.temperature_c), "°C"),
    html("span", { title: node.clusters.join(" / ") }, perCluster(node.freqs_khz, mhz), asked),
    perCluster(node.utilisation, percent),
    figure(node.power_w, "W"),
    [joules(node.energy_j), gap],
    node.basis ?? "–",
    node.workers ? `${node.workers_lent} of ${node.workers} lent` : "–",
    node.services.join(", ") || "–",
    node.board ?? "–",
  ];
  return { cells, remarks: node.problems };
}

/** Fit one value for each cluster into a cell, although a server can have a cluster for every CPU. */
function perCluster(values, text) {
  const known = values.filter((value) => value !== null);
  if (!known.length) return "–";
  if (values.length <= 3) return values.map(text).join(" / ");
  return [...new Set([Math.min(...known), Math.max(...known)].map(text))].join(" to ");
}

export function workerSummary(nodes) {
  const offering = nodes.filter((node) => node.workers);
  if (!offering.length) return "No agent offers workers.";
  const workers = count(sum(offering, "workers"), "worker");
  return `Lent to programs: ${sum(offering, "workers_lent")} of ${workers}, on ${count(offering.length, "node")}.`;
}

export function budgetTable(budgets) {
  const row = (budget) => ({
    cells: [
      budget.name,
      `${figure(budget.power_w, "W")} of ${figure(budget.max_w, "W")}`,
      badge(budget.shed, budget.given_up.length ? "bad" : budget.shed === "nothing" ? "good" : "warn"),
      budget.given_up.join(", ") || "–",
      budget.nodes.length,
    ],
    remarks: budget.problems,
  });
  return table(["Budget", "Power", "Shedding", "Targets given up", "Nodes"], budgets.map(row));
}

export function runTable(runs) {
  const row = (run) => ({
    cells: [
      run.id,
      badge(run.state, RUN_TONES[run.state]),
      run.particles,
      [html("progress", { value: run.steps_done, max: run.steps || 1 }), ` ${run.steps_done} of ${run.steps}`],
    ],
    remarks: run.problem ? [run.problem] : [],
  });
  return runs.length > 0 && table(["Run", "State", "Particles", "Steps"], runs.map(row));
}

function sum(nodes, key) {
  return nodes.reduce((total, node) => total + node[key], 0);
}
