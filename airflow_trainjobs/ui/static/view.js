// What the Experiments tab shows, as its address holds it, and how ticked rows are told apart.
import { shorten } from "./format.js";

const PREFIX = "experiments_"; // keeps ours apart from Airflow's own
const TEXTS = ["task", "filter", "sort", "metric", "offset", "scale", "axis"];
const LISTS = ["ticked", "column"];
const NEVER_COMPARED = new Set(["date", "run", "task", "job"]);
export const LONGEST_VALUE = 28;

export function readView(search) {
  const view = Object.fromEntries([
    ...TEXTS.map((name) => [name, search.get(PREFIX + name) ?? ""]),
    ...LISTS.map((name) => [name, [...new Set(search.getAll(PREFIX + name))]]),
  ]);
  return { ...view, offset: /^\d{1,9}$/.test(view.offset) ? Number(view.offset) : 0 };
}

/** A new address. A change to which rows match, or to their order, goes back to the first page. */
export function changeView(search, changes) {
  const next = new URLSearchParams(search);
  const movesRows = ["task", "filter", "sort"].some((name) => name in changes);
  for (const [name, value] of Object.entries(movesRows ? { ...changes, offset: 0 } : changes)) {
    next.delete(PREFIX + name);
    for (const item of [value].flat().filter(Boolean)) next.append(PREFIX + name, item);
  }
  return next;
}

/** What the table, its plots and its export all ask the server for. */
export function queryOf({ task, filter, sort, column }, timezone) {
  return { task, filter, sort, column, timezone, as_shown: true };
}

export function toggled(list, item) {
  return list.includes(item) ? list.filter((other) => other !== item) : [...list, item];
}

function rank(key) {
  if (key.startsWith("args.")) return 0;
  return key.startsWith("metrics.") ? 1 : 2;
}

/** The keys in which these rows differ: arguments first, then metrics, then the rest. */
export function differences(rows) {
  const keys = [...new Set(rows.flatMap((row) => Object.keys(row.shown)))].filter((key) => !NEVER_COMPARED.has(key));
  const valueIn = (row, key) => (key.startsWith("metrics.") ? row[key] : row.shown[key] || "");
  const differing = keys.filter((key) => rows.some((row) => valueIn(row, key) !== valueIn(rows[0], key)));
  return differing.sort((one, other) => rank(one) - rank(other));
}

/** Names a ticked row by what sets it apart from the others. */
export function labelOf(row, rows) {
  const telling = differences(rows).filter((key) => /^args\.(?!inputs\.)/.test(key) && key in row);
  const parts = telling.slice(0, 2).map((key) => `${key.slice("args.".length)}=${shorten(row[key], LONGEST_VALUE)}`);
  return [rows.some((other) => other.run !== row.run) && row.shown.date, row.task, ...parts].filter(Boolean).join("  ");
}
