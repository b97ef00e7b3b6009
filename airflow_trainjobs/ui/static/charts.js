// A job's curves: its metrics, and what it used.
import { chooser, grid, h, panel, ui } from "./common.js";
import { asText, COLORS, legend, Plot } from "./plot.js";

// Each figure's title, and what it is multiplied by.
const SAMPLED = {
  gpu: ["GPU use, %", 100],
  gpu_memory: ["GPU memory, GiB", 2 ** -30],
  gpu_watts: ["GPU power, W", 1],
  cpu: ["CPU, cores", 1],
  memory: ["Memory, GiB", 2 ** -30],
};

function line({ label, color, points }, unit) {
  return {
    x: points.map(([position]) => position),
    y: points.map(([, value]) => value),
    meta: asText(label).replaceAll("  ", "<br>"), // short lines, so that the label fits a narrow chart
    hovertemplate: `<b>%{y}</b> at ${unit} %{x}<br>%{meta}<extra></extra>`,
    mode: points.length < 30 ? "lines+markers" : "lines",
    line: { color, width: 2 },
    marker: { size: 5 },
  };
}

const along = (title) => ({ title: { text: title, standoff: 4 } });

/** One chart for each figure that was sampled, with a line for each replica. */
export function usageCharts(byReplica) {
  const replicas = Object.keys(byReplica)
    .sort()
    .map((label, index) => ({ label, color: COLORS[index % COLORS.length] }));
  const panels = Object.entries(SAMPLED).flatMap(([name, [title, scale]]) => {
    const scaled = ([minutes, value]) => [minutes, Number((value * scale).toPrecision(3))];
    const sampled = replicas.filter(({ label }) => byReplica[label][name]);
    const traces = sampled.map((replica) =>
      line({ ...replica, points: byReplica[replica.label][name].map(scaled) }, "minute"),
    );
    const layout = { x: along("minutes"), y: { rangemode: "tozero" } };
    return traces.length ? [panel(title, h(Plot, { traces, layout, attributes: { "data-usage": name } }))] : [];
  });
  return panels.length > 0 && h(ui.Stack, { gap: 2 }, grid(...panels), replicas.length > 1 && legend(replicas));
}

/** One chart for each metric. `runs` is a list of {label, color, curves}. */
export function metricCharts(runs, { scale, axis }) {
  const names = [...new Set(runs.flatMap(({ curves }) => Object.keys(curves)))].sort();
  // A library logs a dozen metrics, and the losses are what people come to see.
  const isLoss = (name) => /loss/i.test(name);
  const layout = { x: along(axis === "time" ? "minutes" : "step"), y: { type: scale === "log" ? "log" : "linear" } };
  const panels = [...names.filter(isLoss), ...names.filter((name) => !isLoss(name))].map((metric) => {
    const having = runs.filter(({ curves }) => Object.hasOwn(curves, metric));
    const traces = having.map((run) =>
      line({ ...run, points: run.curves[metric] }, axis === "time" ? "minute" : "step"),
    );
    const hidesPoints = scale === "log" && traces.some(({ y }) => y.some((value) => value <= 0));
    return panel(
      hidesPoints ? `${metric}, where above 0` : metric,
      h(Plot, { traces, layout, attributes: { "data-metric": metric } }),
    );
  });
  return panels.length > 0 && grid(...panels);
}

export function curveOptions({ scale, axis }, change) {
  const scales = Object.entries({ "": "Linear scale", log: "Log scale" });
  const axes = Object.entries({ "": "By step", time: "By time" });
  return h(
    ui.HStack,
    null,
    chooser("Scale", scales, scale, (value) => change({ scale: value })),
    chooser("Axis", axes, axis, (value) => change({ axis: value })),
  );
}
