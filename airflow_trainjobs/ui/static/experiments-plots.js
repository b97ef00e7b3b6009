// One metric against the runs' dates, and against each argument that differs.
import { dagUrl, getJson } from "./api.js";
import { chooser, grid, h, panel, timeText, ui, useEffect, useState } from "./common.js";
import { asText, COLORS, legend, Plot } from "./plot.js";

const OUTCOMES = [
  {
    label: "ran on",
    color: COLORS[0],
    symbol: "circle",
    size: 8,
    has: ({ outcome }) => outcome !== "pruned" && outcome !== "winner",
  },
  {
    label: "pruned, at its last value",
    color: COLORS[9],
    symbol: "x",
    size: 7,
    has: ({ outcome }) => outcome === "pruned",
  },
  { label: "winner", color: COLORS[1], symbol: "star", size: 14, has: ({ outcome }) => outcome === "winner" },
];
const PROMOTED = { label: "promoted", color: COLORS[2], symbol: "diamond-open", size: 14 };

function dots(points, { color, symbol, size }) {
  return {
    x: points.map(({ x }) => x),
    y: points.map(({ value }) => value),
    text: points.map(({ label, promoted }) => asText(label) + (promoted ? `<br>promoted as ${asText(promoted)}` : "")),
    hovertemplate: "<b>%{y}</b> at %{x}<br>%{text}<extra></extra>",
    mode: "markers",
    marker: { color, symbol, size, line: { width: symbol.endsWith("open") ? 2 : 0 } },
  };
}

function byDate({ metric, points }) {
  if (new Set(points.map(({ date }) => date)).size < 2) return null;
  const dated = points
    .map((point) => ({ ...point, x: timeText(point.date) }))
    .sort((one, other) => one.date.localeCompare(other.date));
  const traces = [...new Set(dated.map(({ task_id }) => task_id))].map((task) => {
    const own = dated.filter(({ task_id }) => task_id === task);
    const isSeries = new Set(own.map(({ date }) => date)).size === own.length;
    return {
      ...dots(own, OUTCOMES[0]),
      mode: isSeries ? "lines+markers" : "markers",
      line: { color: COLORS[0], width: 1 },
    };
  });
  const promoted = dated.filter((point) => point.promoted);
  const plot = h(Plot, {
    traces: [...traces, dots(promoted, PROMOTED)],
    layout: { x: { type: "date" } },
    attributes: { "data-dates": metric },
  });
  return panel(`${metric} by date`, plot, promoted.length > 0 && legend([PROMOTED]));
}

function axisFor(values) {
  if (values.some((value) => typeof value === "string")) return { type: "category" };
  const numbers = values.filter((value) => value !== null);
  const isWide = Math.min(...numbers) > 0 && Math.max(...numbers) > 20 * Math.min(...numbers);
  return { type: isWide ? "log" : "linear" };
}

function byArguments({ metric, points, arguments: byName }) {
  const outcomes = OUTCOMES.filter(({ has }) => points.some(has));
  const panels = Object.entries(byName).map(([name, values]) => {
    const all = points.map((point, at) => ({
      ...point,
      x: typeof values[at] === "string" ? asText(values[at]) : values[at],
    }));
    const placed = all.filter(({ x }) => x !== null);
    const traces = outcomes.map((outcome) => dots(placed.filter(outcome.has), outcome));
    return panel(
      `${metric} by ${name}`,
      h(Plot, { traces, layout: { x: axisFor(values) }, attributes: { "data-argument": name } }),
    );
  });
  return panels.length > 0 && h(ui.Stack, { gap: 2 }, grid(...panels), outcomes.length > 1 && legend(outcomes));
}

export function Plots({ dagId, query, page, metric, change }) {
  const [plot, setPlot] = useState();
  const url = dagUrl(dagId, "experiments/scatter", { ...query, sort: "", metric });
  // Only when the rows may have changed, since the server reads all of them for this.
  const news = page.live ? page : JSON.stringify([page.matching, page.totals]);
  useEffect(() => {
    const stop = new AbortController();
    getJson(url, stop.signal).then(setPlot, () => stop.signal.aborted || setPlot(undefined));
    return () => stop.abort();
  }, [url, news]);
  const drawn = plot ? [byDate(plot), byArguments(plot)].filter(Boolean) : [];
  if (!drawn.length) return null;
  const names = plot.metrics.map((name) => [name, name]);
  const choice = chooser("Metric", names, plot.metric, (name) => change({ metric: name }));
  return h(ui.Stack, { gap: 2 }, h(ui.HStack, null, "Plot", choice), ...drawn);
}
