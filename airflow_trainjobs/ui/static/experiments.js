// The Dag's tab: every experiment, across runs and mapped tasks. The server sorts, filters and pages.
import { dagUrl, get, timeZone, useLive } from "./api.js";
import {
  afterRemount,
  chooser,
  empty,
  h,
  loading,
  muted,
  notice,
  pager,
  ui,
  useAddress,
  useEffect,
  useState,
} from "./common.js";
import { Comparison } from "./experiments-compare.js";
import { Plots } from "./experiments-plots.js";
import { columnChooser, experimentsTable } from "./experiments-table.js";
import { formatAmount, formatCount } from "./format.js";
import { COLORS } from "./plot.js";
import { changeView, queryOf, readView } from "./view.js";

const PAGE = 25;
const TYPING_MS = 300;

async function download(dagId, query) {
  const reply = await get(dagUrl(dagId, "experiments.csv", query));
  const href = URL.createObjectURL(await reply.blob());
  Object.assign(document.createElement("a"), { href, download: `${dagId}-experiments.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

function Toolbar({ dagId, page, view, change }) {
  const [text, setText] = useState(view.filter);
  const [isChoosing, setChoosing] = useState(false);
  const [problem, setProblem] = useState();
  useEffect(() => setText(view.filter), [view.filter]);
  useEffect(() => setProblem(undefined), [text]);
  useEffect(() => {
    const timer = text === view.filter ? undefined : setTimeout(() => change({ filter: text }), TYPING_MS);
    return () => clearTimeout(timer);
  }, [text, view.filter]);
  // Of the filter as it is typed, which the address may not have yet.
  const save = () =>
    download(dagId, queryOf({ ...view, filter: text }, timeZone())).catch((error) => setProblem(error.message));
  const tasks = ["", ...(page?.tasks ?? [view.task].filter(Boolean))].map((task) => [task, task || "All tasks"]);
  const placeholder = "Filter by words or conditions, such as state=success loss<0.1";
  return h(
    ui.Stack,
    { gap: 2 },
    h(
      ui.HStack,
      { wrap: "wrap" },
      chooser("Task", tasks, view.task, (task) => change({ task, sort: "", column: [] })), // another task has other columns
      h(ui.Input, {
        size: "xs",
        flex: 1,
        minW: 48,
        "aria-label": "Filter",
        placeholder,
        value: text,
        onChange: (event) => setText(event.target.value),
      }),
      h(
        ui.Button,
        { size: "xs", variant: "outline", "aria-expanded": isChoosing, onClick: () => setChoosing(!isChoosing) },
        "Columns",
      ),
      h(ui.Button, { size: "xs", variant: "outline", onClick: save }, "Export CSV"),
    ),
    isChoosing && page && columnChooser(page, change),
    problem && notice("error", `Nothing was exported. ${problem}`),
  );
}

function showCurves() {
  const comparison = document.getElementById("trainjobs-comparison");
  comparison.focus({ preventScroll: true });
  comparison.scrollIntoView({ block: "start" });
}

function footer(page, view, change) {
  const range = `${view.offset + 1}–${view.offset + page.rows.length} of ${formatCount(page.matching)}`;
  const parts = [
    page.rows.length ? range : "No experiment matches",
    page.gpu_hours > 0 && `${formatAmount(page.gpu_hours)} GPU-hours in all`,
    !view.ticked.length && `Tick up to ${COLORS.length} to compare them`,
  ];
  return h(
    ui.HStack,
    null,
    muted(parts.filter(Boolean).join(" · "), { flex: 1 }),
    view.ticked.length > 0 &&
      h(ui.Button, { size: "xs", variant: "surface", onClick: showCurves }, `Compare ${view.ticked.length} ↓`),
    pager(view.offset, PAGE, page.matching, (offset) => change({ offset })),
  );
}

function Experiments({ dagId }) {
  const [address, edit] = useAddress();
  const change = (changes) => edit((search) => changeView(search, changes));
  const view = readView(address);
  const query = queryOf(view, timeZone());
  const { data: page, error } = useLive(
    dagUrl(dagId, "experiments", { ...query, ticked: view.ticked, offset: view.offset, limit: PAGE }),
  );

  if (!page && !error) return loading();
  if (page?.total === 0)
    return empty(
      "No experiments yet",
      "Every training job that this Dag runs is listed here, to sort, filter and compare.",
    );
  return h(
    ui.Stack,
    { gap: 2, p: 2, fontSize: "sm", "data-testid": "experiments" },
    h(Toolbar, { dagId, page, view, change }),
    error && notice("error", error),
    page && experimentsTable(dagId, page, view, change),
    page && footer(page, view, change),
    page?.totals.text && h(ui.Text, { "data-testid": "totals" }, page.totals.text),
    page && view.ticked.length > 0 && h(Comparison, { dagId, page, view, change }),
    page && h(Plots, { dagId, query, page, metric: view.metric, change }),
  );
}

// Airflow looks for the component under the tab's name.
globalThis.Experiments = afterRemount(({ dagId }) => h(Experiments, { key: dagId, dagId }));
