// Formats figures as text. A missing one is a dash, never a zero.

export const LOAD_UNITS = { connections: "users", requests: "requests/s" };

/** Format a number with three significant digits, or with all that are before the point. */
export function figure(value, unit = "") {
  if (value === null) return "–";
  const digits = Math.abs(value) >= 100 ? Math.round(value) : Number(value.toPrecision(3));
  return unit ? `${digits} ${unit}` : `${digits}`;
}

export function mhz(freqKhz) {
  return figure(freqKhz && freqKhz / 1000);
}

export function percent(share) {
  return share === null ? "–" : `${Math.round(100 * share)}%`;
}

export function joules(energyJ) {
  if (energyJ >= 1e6) return figure(energyJ / 1e6, "MJ");
  return energyJ >= 1e3 ? figure(energyJ / 1e3, "kJ") : figure(energyJ, "J");
}

export function count(number, noun) {
  return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function clock(unixS, withSeconds = true) {
  return new Date(1000 * unixS).toTimeString().slice(0, withSeconds ? 8 : 5);
}

export function day(unixS) {
  return new Date(1000 * unixS).toLocaleDateString("en", { month: "short", day: "numeric" });
}
