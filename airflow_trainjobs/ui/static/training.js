// The page in Airflow's navigation: every Dag that the user may read, from what Airflow has stored.
import { routeUrl, useLive } from "./api.js";
import { afterRemount, h, loading, notice, ui, useAddress } from "./common.js";
import { jobs, PAGE } from "./training-jobs.js";
import { Models } from "./training-models.js";
import { Spending } from "./training-spending.js";

function Training() {
  const [search, edit] = useAddress();
  const change = (name, value) => edit((query) => new URLSearchParams({ ...Object.fromEntries(query), [name]: value }));
  const offset = Math.max(0, Number.parseInt(search.get("offset"), 10) || 0);
  const { data: found, error } = useLive(routeUrl("training/jobs", { offset, limit: PAGE }));
  const hasAnswer = Boolean(found || error); // the rest waits, so that it does not slow the jobs down
  return h(
    ui.Stack,
    { gap: 5, p: 2, fontSize: "sm", "data-testid": "training" },
    h(
      ui.Stack,
      { as: "section", gap: 2, "data-testid": "jobs" },
      h(ui.Heading, { size: "md" }, "Training jobs"),
      error && notice("error", error),
      ...(found ? jobs(found, offset, (to) => change("offset", to)) : [!error && loading()]),
    ),
    hasAnswer && h(Spending, { search, change }),
    hasAnswer && h(Models),
  );
}

// Airflow looks for the component under the page's name.
globalThis.Training = afterRemount(() => h(Training));
