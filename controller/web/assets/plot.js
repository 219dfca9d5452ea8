// Plots one quantity against time, as SVG.

import { html, show, svg } from "./dom.js";
import { clock, day, figure } from "./format.js";

const HEIGHT = 140;
const MARGIN = { left: 44, right: 8, top: 8, bottom: 20 };
const TIME_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400, 172800, 345600];
const PIXELS_PER_LABEL = 80;

export class Plot {
  /** `point` is called with the point under the pointer, or with null when that leaves. */
  constructor(name, point) {
    this.caption = html("figcaption");
    this.image = svg("svg", { role: "img" });
    this.element = html("figure", { "data-plot": name }, this.caption, this.image);
    this.cursor = svg("line", { class: "cursor", y1: MARGIN.top, y2: HEIGHT - MARGIN.bottom });
    this.points = [];
    this.image.addEventListener("pointermove", (event) => point(this.nearest(event.clientX)));
    this.image.addEventListener("pointerleave", () => point(null));
  }

  /** Draw the points. `spec` has a title, a unit, a note, and the keys of the `value` and of the `wanted` one. */
  draw(spec, points, [fromS, toS], emptyText) {
    const right = this.image.clientWidth - MARGIN.right;
    const bottom = HEIGHT - MARGIN.bottom;
    const known = points.filter((point) => point[spec.value] !== null);
    const x = (unixS) => MARGIN.left + ((unixS - fromS) / (toS - fromS)) * (right - MARGIN.left);
    Object.assign(this, { spec, points: known.length ? points : [], x });
    this.image.setAttribute("aria-label", `${spec.title} against time`);
    if (!known.length) {
      const place = { x: "50%", y: "50%", "text-anchor": "middle" };
      this.image.replaceChildren(svg("text", place, points.length ? spec.missing : emptyText));
      return;
    }
    const misses = spec.marksMisses ? points.filter((point) => point.missed) : [];
    const wanted = Math.max(...points.map((point) => point[spec.wanted] ?? 0));
    const highest = Math.max(...known.map((point) => point[spec.value]), ...misses.map((point) => point.worst_ms));
    // One outage must not flatten the line that matters against the axis.
    const levels = valueTicks(Math.max(wanted, spec.marksMisses ? Math.min(highest, 3 * wanted) : highest));
    const y = (value) => bottom - Math.min(value / levels.at(-1), 1) * (bottom - MARGIN.top);
    const label = (level) => (level === levels.at(-1) && highest > level ? "≥" : "") + levelText(level);
    this.image.replaceChildren(
      ...levels.flatMap((level) => [
        svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
        svg("text", { x: MARGIN.left - 6, y: y(level) + 4, "text-anchor": "end" }, label(level)),
      ]),
      ...timeTicks(fromS, toS, (right - MARGIN.left) / PIXELS_PER_LABEL)
        .filter(([unixS]) => x(unixS) < right - 20)
        .map(([unixS, text]) => svg("text", { x: x(unixS), y: HEIGHT - 4, "text-anchor": "middle" }, text)),
      svg("path", { class: "value", d: steps(points, spec.value, x, y) }),
      svg("path", { class: "wanted", d: steps(points, spec.wanted, x, y) }),
      ...misses.map((point) =>
        svg("circle", { class: "miss", cx: x((point.from_s + point.to_s) / 2), cy: y(point.worst_ms), r: 2.5 }),
      ),
    );
  }

  /** Mark a point and put its figure in the caption. Null removes the mark. */
  read(point) {
    const { title, unit, note, value, marksMisses } = this.spec;
    let aside = note ? `${unit}; ${note}` : unit;
    this.cursor.remove();
    if (point && this.points.length) {
      const worst = marksMisses && point.intervals > 1 ? `, worst ${figure(point.worst_ms, unit)}` : "";
      aside = `${figure(point[value], unit)}${worst} on ${day(point.to_s)} at ${clock(point.to_s)}`;
      for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, this.x((point.from_s + point.to_s) / 2));
      this.image.append(this.cursor);
    }
    show(this.caption, html("b", {}, title), html("span", { class: "quiet" }, aside));
  }

  nearest(clientX) {
    const pointerX = clientX - this.image.getBoundingClientRect().left;
    const distance = (point) => Math.abs(this.x((point.from_s + point.to_s) / 2) - pointerX);
    return this.points.reduce((best, point) => (best && distance(best) <= distance(point) ? best : point), null);
  }
}

/** Return a path in which each value holds for its interval. It breaks where there is no reading. */
function steps(points, key, x, y) {
  let path = "";
  let last = null;
  for (const point of points) {
    const value = point[key] ?? null;
    if (value !== null) {
      const isJoined = last && point.from_s - last.to_s <= (point.to_s - point.from_s) / 2;
      const level = y(value).toFixed(1);
      path += isJoined ? `V${level}` : `M${x(point.from_s).toFixed(1)} ${level}`;
      path += `H${x(point.to_s).toFixed(1)}`;
    }
    last = value === null ? null : point;
  }
  return path;
}

function valueTicks(highest) {
  const rough = (highest || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 2.5, 5].find((factor) => factor * unit >= rough) ?? 10);
  return Array.from({ length: Math.ceil((highest || 1) / step) + 1 }, (_, index) => index * step);
}

function levelText(level) {
  return level >= 10000 ? `${figure(level / 1000)}k` : figure(level);
}

function timeTicks(fromS, toS, most) {
  const stepS = TIME_STEPS_S.find((step) => (toS - fromS) / step <= most) ?? toS - fromS;
  const offsetS = 60 * new Date(1000 * toS).getTimezoneOffset();
  const ticks = [];
  for (let atS = Math.ceil((fromS - offsetS) / stepS) * stepS + offsetS; atS <= toS; atS += stepS) {
    ticks.push([atS, (atS - offsetS) % 86400 ? clock(atS, stepS < 60) : day(atS)]);
  }
  return ticks;
}
