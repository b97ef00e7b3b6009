// The Training page's spending: by day, Dag and target, and how much of it was waste.
import { routeUrl, timeZone, useLive } from "./api.js";
import { chooser, fact, facts, grid, h, loading, muted, notice, pageLink, panel, table, ui } from "./common.js";
import { formatAmount, formatShare, plural } from "./format.js";
import { COLORS, legend, Plot } from "./plot.js";

const SLOW_MS = 60000;
const PERIODS = ["7", "30", "90"];
const UNITS = { cost: "Cost", gpu_hours: "GPU-hours" };
const KINDS = [
  { kind: "useful", label: "useful", color: COLORS[0] },
  { kind: "failed", label: "failed or stopped", color: COLORS[5] },
  { kind: "preempted", label: "lost to pre-emption", color: COLORS[1] },
  { kind: "idle", label: "idle", color: COLORS[4] },
];

function byDay(days, unit) {
  const traces = KINDS.map(({ kind, label, color }) => ({
    type: "bar",
    x: days.map(({ name }) => name),
    y: days.map((day) => day[unit][kind]),
    marker: { color },
    hovertemplate: `<b>%{y:,.4~r}</b> ${label}<br>%{x}<extra></extra>`,
  }));
  const layout = { barmode: "stack", x: { type: "date", tickformat: "%b %-d" }, y: { rangemode: "tozero" } };
  return panel("By day", h(Plot, { traces, layout, attributes: { "data-spending": unit } }), legend(KINDS));
}

function breakdown(title, lines, unit, name) {
  const rows = lines.map(({ name: key, unpriced, [unit]: { spent, wasted } }) => [
    name(key),
    unit === "cost" && unpriced && !spent ? "no price" : formatAmount(spent),
    spent ? formatShare(wasted / spent) : "",
  ]);
  return panel(`By ${title}`, table(`By ${title}`, ["Name", ` ${UNITS[unit]}`, " Waste"], rows, { maxH: 52 }));
}

function figures(found, unit) {
  const { spent, wasted, saved } = found.total[unit];
  if (!spent && !saved) {
    const why =
      unit === "cost" ? "Give a target a price to see costs." : "No job that ended held a GPU, or had a price.";
    return [muted(`Nothing in this time. ${why}`)];
  }
  const dagLink = (dagId) => pageLink(`/dags/${encodeURIComponent(dagId)}/plugin/experiments`, dagId);
  return [
    facts(
      fact(UNITS[unit], formatAmount(spent)),
      fact("Waste", `${formatAmount(wasted)} (${formatShare(spent ? wasted / spent : 0)})`),
      saved > 0 && fact("Saved by reuse", formatAmount(saved)),
      unit === "cost" &&
        found.total.unpriced > 0 &&
        fact("Left out", `${plural(found.total.unpriced, "job")} with no price`),
    ),
    grid(
      byDay(found.days, unit),
      breakdown("Dag", found.dags, unit, dagLink),
      breakdown("target", found.targets, unit, String),
    ),
  ];
}

export function Spending({ search, change }) {
  const days = PERIODS.includes(search.get("days")) ? search.get("days") : "30";
  const { data: found, error } = useLive(routeUrl("training/spending", { days, timezone: timeZone() }), SLOW_MS);
  const usual = found?.total.cost.spent ? "cost" : "gpu_hours";
  const unit = Object.hasOwn(UNITS, search.get("unit") ?? "") ? search.get("unit") : usual;
  const periods = PERIODS.map((count) => [count, `Last ${count} days`]);
  return h(
    ui.Stack,
    { as: "section", gap: 2, "data-testid": "spending" },
    h(
      ui.HStack,
      null,
      h(ui.Heading, { size: "md", mr: 2 }, "Spending"),
      chooser("Period", periods, days, (value) => change("days", value)),
      chooser("Unit", Object.entries(UNITS), unit, (value) => change("unit", value)),
      muted("Each job counts on the day that it ended."),
    ),
    error && notice("error", error),
    ...(found ? figures(found, unit) : [!error && loading()]),
  );
}
