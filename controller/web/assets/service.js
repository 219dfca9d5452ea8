// Shows one service: its last decision, its plots, and what its policy has learned.

import { badge, html, problemList, show } from "./dom.js";
import { LOAD_UNITS, count, figure, mhz } from "./format.js";
import { heatKey, heatTable } from "./heat.js";
import { Plot } from "./plot.js";

const MODES = {
  governing: {
    tone: "good",
    lead: (service, detail) => (detail.has_rules ? "Governing with " : `Running at ${mhz(service.freq_khz)} MHz: `),
  },
  watching: { tone: "quiet", lead: () => "Only watching, and " },
  "handed-back": { tone: "warn", lead: () => "Not governed: " },
  released: { tone: "bad", lead: () => "Not governed: " },
  waiting: { tone: "warn", lead: () => "Waiting: " },
};

export class ServiceCard {
  constructor(name) {
    const pointAt = (point) => {
      this.pointed = point;
      for (const plot of Object.values(this.plots)) if (plot.spec) plot.read(point);
    };
    const names = ["latency", "load", "frequency", "power"];
    this.plots = Object.fromEntries(names.map((name) => [name, new Plot(name, pointAt)]));
    this.pointed = null;
    this.head = html("div");
    this.heat = html("div", { class: "scroll" });
    this.key = html("div");
    this.element = html(
      "section",
      { "data-service": name },
      this.head,
      html("div", { class: "plots" }, Object.values(this.plots).map((plot) => plot.element)),
      html("h3", {}, "What it has learned"),
      this.heat,
      this.key,
    );
  }

  describe(service, detail) {
    const { tone, lead } = MODES[service.mode];
    const settings = `${service.policy}; ${service.statistic} latency up to ${service.target_ms} ms; every ${detail.interval_s} s`;
    show(
      this.head,
      html("div", { class: "heading" }, html("h2", {}, service.name), badge(service.mode, tone), html("span", { class: "quiet" }, settings)),
      html("p", { class: "reason" }, `${lead(service, detail)}${service.reason}.`),
      html("p", { class: "quiet" }, record(service, detail)),
      problemList(service.problems),
    );
    const map = detail.heat_map;
    const isEmpty = !map?.columns.length;
    const wasEmpty = !this.heat.firstChild;
    show(this.heat, !isEmpty && heatTable(map, service.target_ms));
    const nothing = map || service.mode === "waiting" ? "Nothing yet." : `The policy ${service.policy} learns nothing.`;
    const notTheRule = !isEmpty && detail.has_rules && html("p", { class: "quiet" }, "This is for a node held at one frequency, and not for the rule.");
    show(this.key, isEmpty ? html("p", { class: "quiet" }, nothing) : heatKey(map), notTheRule);
    const present = wasEmpty && this.heat.querySelector(".present");
    if (present) this.heat.scrollLeft = present.offsetLeft - this.heat.clientWidth / 2;
  }

  /** Draw the plots. `points` is null if the history cannot be read. */
  plot(service, detail, points, nowS, spanS) {
    const emptyText = points ? "No interval yet" : "The history cannot be read";
    points ??= [];
    const lastS = points.at(-1)?.to_s ?? nowS;
    // A silence shows as a gap on the right, but does not push the history out of sight.
    const endS = Math.min(Math.max(nowS, lastS), lastS + spanS / 4);
    const range = [Math.min(...points.map((point) => point.from_s), endS - 1), endS];
    const bases = [...new Set(points.map((point) => point.basis).filter(Boolean))].sort();
    const specs = {
      latency: {
        title: `Latency, ${service.statistic}`, unit: "ms", note: "dashed: the target; dots: misses",
        value: "latency_ms", wanted: "target_ms", marksMisses: true, missing: "No requests",
      },
      load: { title: "Load", unit: LOAD_UNITS[detail.signal], value: "load" },
      frequency: {
        title: "Frequency", unit: "MHz", value: "ran_mhz", missing: "No frequency reading",
        // An interval keeps only its last order, which for a fast policy would look like throttling.
        ...(detail.is_fast ? { note: "typical of each interval" } : { note: "dashed: asked for", wanted: "asked_mhz" }),
      },
      power: { title: "Power", unit: "W", note: bases.join(" and "), value: "power_w", missing: "No power reading" },
    };
    for (const [name, plot] of Object.entries(this.plots)) {
      plot.draw(specs[name], points, range, emptyText);
      plot.read(this.pointed);
    }
  }
}

function record(service, detail) {
  const sentences = [];
  if (service.requests !== null) {
    const load = figure(service.load, LOAD_UNITS[detail.signal]);
    const latency = service.latency_ms === null ? "" : `${figure(service.latency_ms, "ms")}, `;
    sentences.push(`Last interval: ${latency}${count(service.requests, "request")}, ${load}.`);
  }
  if (service.qsr !== null) {
    // The share is rounded down, so that 100% means no miss at all.
    const met = Math.floor(1000 * service.qsr + 1e-9) / 10;
    sentences.push(`${count(service.intervals, "interval")} so far; the target was met in ${met}% of the busy ones.`);
  }
  return sentences.join(" ");
}
