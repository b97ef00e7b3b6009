// The task instance's tab: the truth about any of its tries.
import { dagUrl, useLive } from "./api.js";
import { curveOptions, metricCharts, usageCharts } from "./charts.js";
import {
  afterRemount,
  badge,
  chooser,
  code,
  empty,
  fact,
  facts,
  grid,
  h,
  loading,
  muted,
  notice,
  outsideLink,
  panel,
  servingBadge,
  slaBadge,
  stateBadge,
  table,
  taskLink,
  timeText,
  ui,
  useAddress,
} from "./common.js";
import { formatAmount, formatCount, formatDuration, USAGE } from "./format.js";
import { deployment } from "./job-deployment.js";
import { timeline } from "./job-timeline.js";
import { COLORS } from "./plot.js";

function whereItStands({ state, target, job }) {
  const describeCommand = `trainjobs describe ${target} ${job}`;
  if (state === "stopped") return notice("info", "Its task no longer wanted this job, which was seen to stop.");
  if (state === "left running")
    return notice(
      "info",
      `The task did not wait for this job, and no sensor follows it. To see it: ${describeCommand}`,
    );
  if (state !== "may be alive") return null;
  return notice(
    "warning",
    `Nobody follows this job, and it has not been seen to stop. The janitor DAG will stop it. To see it: ${describeCommand}`,
  );
}

function heading(job, tryChooser) {
  return h(
    ui.HStack,
    { wrap: "wrap", gap: 3 },
    tryChooser,
    h(ui.Heading, { size: "md" }, job.job ?? "No job was submitted"),
    stateBadge(job.state),
    job.cause && badge(job.cause, { colorPalette: "failed" }),
    job.diagnosis && badge(job.diagnosis, { colorPalette: "failed" }),
    job.reused_from && badge("reused"),
    job.serving && servingBadge(job.serving, job.page),
    job.link && outsideLink(job.link, `Open on ${job.target}`, { ml: "auto" }),
  );
}

function figures(job) {
  return facts(
    fact("Target", job.target),
    job.duration_seconds !== null && fact("Duration", formatDuration(job.duration_seconds)),
    job.estimate && fact("Estimated finish", timeText(job.estimate)),
    job.finished_at && fact("Finished", timeText(job.finished_at)),
    job.sla && fact("SLA", timeText(job.sla.deadline), slaBadge(job.sla.verdict)),
    job.restarts > 0 && fact("Restarts", String(job.restarts)),
    job.gpu_hours > 0 && fact("GPU-hours", formatAmount(job.gpu_hours)),
    job.cost !== null &&
      fact("Cost", formatAmount(job.cost) + (job.max_cost ? ` of ${formatAmount(job.max_cost)}` : "")),
    ...Object.entries(USAGE).map(
      ([key, [title, format]]) => job.usage[key] !== null && fact(title, format(job.usage[key])),
    ),
    job.reused_from && fact("Ran in", taskLink(job.reused_from, job.reused_from.run_id)),
  );
}

function progress({ step, total, state }) {
  if (step === null) return null;
  if (!(total > 0)) return muted(`Step ${formatCount(step)}`);
  const value = Math.max(0, Math.min(100, (100 * step) / total));
  const colorPalette = { succeeded: "success", failed: "failed", running: "running" }[state] ?? "gray";
  const track = h(ui.Progress.Track, { "aria-label": "Progress" }, h(ui.Progress.Range));
  return h(
    ui.HStack,
    { gap: 3 },
    h(ui.Progress.Root, { value, colorPalette, flex: 1, size: "sm" }, track),
    muted(`Step ${formatCount(step)} of ${formatCount(total)}`),
  );
}

function curves(job, options, change) {
  if (!Object.keys(job.curves).length) return null;
  const run = { label: job.job, color: COLORS[0], curves: options.axis === "time" ? job.curves_by_time : job.curves };
  return h(
    ui.Stack,
    { gap: 2 },
    curveOptions(options, change),
    metricCharts([run], options) || muted("This job's steps were not timed."),
  );
}

function details(job) {
  const ending = ({ reason, exit_code }) => reason || (exit_code === null ? "" : `exit ${exit_code}`);
  const replicas = job.replicas.map((item) => [item.name, stateBadge(item.state), item.where, ending(item)]);
  const metrics = Object.entries(job.shown_metrics).sort();
  return grid(
    metrics.length > 0 && panel("Metrics", table("Metrics", ["Name", " Last value"], metrics)),
    replicas.length > 0 && panel("Replicas", table("Replicas", ["Name", "State", "Where", "Ending"], replicas)),
  );
}

function nothing(job, tryChooser) {
  const isOver = !job.live || job.try_number < job.tries;
  const why = isOver
    ? "This try ran none, or kept no record of it. Its log says what happened."
    : "A task that runs a job shows it here.";
  return [tryChooser, empty("No training job", why)];
}

function Job({ address }) {
  const [search, edit] = useAddress();
  const change = (changes) =>
    edit((next) => {
      for (const [name, value] of Object.entries(changes)) value ? next.set(name, value) : next.delete(name);
      return next;
    });
  // Airflow's own tabs keep the try under this name too.
  const asked = Number.parseInt(search.get("try_number"), 10);
  const { dag_id: dagId, ...task } = address;
  const { data: job, error } = useLive(dagUrl(dagId, "job", { ...task, try_number: asked > 0 ? asked : null }));
  if (!job) return error ? notice("error", error) : loading();

  const tries = Array.from({ length: job.tries ?? 0 }, (_, at) => [at + 1, `Try ${at + 1}`]);
  const choose = (number) => change({ try_number: Number(number) === job.tries ? "" : number });
  const tryChooser = tries.length > 1 && chooser("Try", tries, job.try_number, choose, { alignSelf: "start" });
  const options = { scale: search.get("scale") ?? "", axis: search.get("axis") ?? "" };
  const frame = (...parts) =>
    h(
      ui.Stack,
      { gap: 3, p: 2, fontSize: "sm", "data-testid": "training-job" },
      error && notice("warning", `This may be out of date: ${error}`),
      ...parts,
    );
  if (job.deployment) return frame(...deployment(job.deployment));
  if (!job.state) return frame(...nothing(job, tryChooser), timeline(job.timeline, address));
  return frame(
    heading(job, tryChooser),
    whereItStands(job),
    job.not_promoted && notice("info", `Its model was not promoted: ${job.not_promoted}`),
    figures(job),
    progress(job),
    job.message &&
      job.state !== "succeeded" &&
      code(job.message, { p: 3, borderRadius: "md", bg: job.cause ? "bg.error" : "bg.muted" }),
    curves(job, options, change),
    timeline(job.timeline, address),
    job.last_lines.length > 0 && panel("Last lines", code(job.last_lines.join("\n"))),
    usageCharts(job.usage_curves),
    details(job),
    job.events.length > 0 && panel("Events", code(job.events.join("\n"))),
    job.output_uri && panel("Output", code(job.output_uri)),
    job.spec && panel("Submitted spec", code(JSON.stringify(job.spec, null, 2))),
  );
}

// Airflow looks for the component under the tab's name.
globalThis["Training Job"] = afterRemount(({ dagId, runId, taskId, mapIndex }) => {
  const address = { dag_id: dagId, run_id: runId, task_id: taskId, map_index: Number(mapIndex ?? -1) };
  return h(Job, { key: JSON.stringify(address), address });
});
