// Airflow lends plugins its own React and Chakra UI, so the pages follow its theme and need no build step.
// Text from jobs only ever becomes a React child, which is never parsed as HTML.
import { timeZone } from "./api.js";
import { formatTime } from "./format.js";

export const { createElement: h, useEffect, useRef, useState } = globalThis.React;
export const ui = globalThis.ChakraUI;
const router = globalThis.ReactRouterDOM;
const { useSearchParams } = router;

const PALETTES = {
  succeeded: "success",
  deployed: "success",
  reused: "success",
  missing: "failed",
  pending: "queued",
  submitted: "queued",
  stopped: "gray",
  unknown: "gray",
  cleared: "gray",
  "left running": "blue",
  "may be alive": "orange",
};
const VERDICTS = {
  met: ["success", "met"],
  on_track: ["success", "on track"],
  at_risk: ["orange", "at risk"],
  missed: ["failed", "missed"],
};

export const timeText = (time) => formatTime(time, timeZone());

export const pageLink = (to, text) => h(ui.Link, { asChild: true, color: "fg.info" }, h(router.Link, { to }, text));

export const outsideLink = (href, text, props) =>
  h(ui.Link, { href, target: "_blank", rel: "noopener noreferrer", color: "fg.info", ...props }, `${text} ↗`);

export function taskLink({ dag_id, run_id, task_id, map_index }, text, tryNumber) {
  const [dag, run, task] = [dag_id, run_id, task_id].map(encodeURIComponent);
  const mapped = map_index >= 0 ? `/mapped/${map_index}` : "";
  return pageLink(
    `/dags/${dag}/runs/${run}/tasks/${task}${mapped}/plugin/training-job${tryNumber ? `?try_number=${tryNumber}` : ""}`,
    text,
  );
}

export const badge = (text, props) => h(ui.Badge, { variant: "surface", ...props }, text);

export const stateBadge = (state) =>
  badge(state.replaceAll("_", " "), {
    colorPalette: PALETTES[state] ?? state,
    variant: "solid",
    borderRadius: "full",
    px: 2,
  });

export const slaBadge = (verdict) => verdict && badge(VERDICTS[verdict][1], { colorPalette: VERDICTS[verdict][0] });

export function servingBadge(models, page) {
  const label = badge(`Serving ${models}${page ? " ↗" : ""}`, { colorPalette: "info" });
  return page
    ? h(ui.Link, { href: page, target: "_blank", rel: "noopener noreferrer", title: "Open its page" }, label)
    : label;
}

export const muted = (text, props) => h(ui.Text, { color: "fg.muted", ...props }, text);

export const fact = (label, ...value) =>
  h(
    ui.Box,
    { key: label, minW: 0 },
    muted(label, { fontSize: "xs" }),
    h(ui.HStack, { overflowWrap: "anywhere" }, ...value),
  );

export const facts = (...items) => h(ui.Flex, { wrap: "wrap", columnGap: 8, rowGap: 2 }, ...items);

export const code = (text, props) =>
  h(
    ui.Box,
    { as: "pre", fontFamily: "mono", fontSize: "xs", whiteSpace: "pre-wrap", overflowWrap: "anywhere", ...props },
    text,
  );

export const notice = (status, text) =>
  h(
    ui.Alert.Root,
    { status, size: "sm", role: "status" },
    h(ui.Alert.Indicator),
    h(ui.Alert.Title, { whiteSpace: "pre-wrap", overflowWrap: "anywhere" }, text),
  );

export const panel = (title, ...children) =>
  h(
    ui.Box,
    { key: title, borderWidth: 1, borderRadius: "md", p: 3, minW: 0 },
    h(ui.Heading, { size: "sm", mb: 2, truncate: true }, title),
    ...children,
  );

export const grid = (...panels) =>
  h(
    ui.Box,
    { display: "grid", gap: 3, gridTemplateColumns: "repeat(auto-fit, minmax(min(300px, 100%), 1fr))" },
    ...panels,
  );

/** A box that scrolls must take the focus, or a keyboard cannot reach what it hides. */
export const scrolling = (label, props, child) =>
  h(
    ui.Box,
    { overflow: "auto", tabIndex: 0, role: "region", "aria-label": label, focusVisibleRing: "inside", ...props },
    child,
  );

/** A title that starts with a space marks a column of numbers. */
export function table(label, titles, rows, props = { maxH: 80 }) {
  const { Root, Header, Body, Row, ColumnHeader, Cell } = ui.Table;
  const align = (at) => ({ textAlign: titles[at].startsWith(" ") ? "end" : "start" });
  const head = h(
    Header,
    null,
    h(Row, { bg: "transparent" }, ...titles.map((title, at) => h(ColumnHeader, align(at), title.trim()))),
  );
  const body = rows.map((cells) => h(Row, { bg: "transparent" }, ...cells.map((cell, at) => h(Cell, align(at), cell))));
  return scrolling(label, props, h(Root, { size: "sm", whiteSpace: "nowrap" }, head, h(Body, null, ...body)));
}

/** `options` are pairs of a value and its text. */
export function chooser(label, options, value, choose, props) {
  const items = options.map(([key, text]) => h("option", { key, value: key }, text));
  const field = h(
    ui.NativeSelect.Field,
    { "aria-label": label, value, onChange: (event) => choose(event.target.value) },
    items,
  );
  return h(ui.NativeSelect.Root, { size: "xs", w: "auto", maxW: 52, ...props }, field, h(ui.NativeSelect.Indicator));
}

export function pager(offset, size, total, turn) {
  const button = (label, to, disabled) =>
    h(ui.Button, { size: "xs", variant: "outline", disabled, onClick: () => turn(to) }, label);
  if (total <= size && offset === 0) return null;
  return h(
    ui.HStack,
    null,
    button("Previous", Math.max(0, offset - size), offset === 0),
    button("Next", offset + size, offset + size >= total),
  );
}

export const empty = (title, text) =>
  h(ui.Box, { py: 8, textAlign: "center" }, h(ui.Heading, { size: "md" }, title), muted(text, { mt: 1 }));

export const loading = () => h(ui.Box, { py: 8, textAlign: "center" }, h(ui.Spinner));

/** The address's query, and a function that edits it. The router follows a moment later, but an edit shows at once. */
export function useAddress() {
  const [search, setSearch] = useSearchParams();
  const [address, setAddress] = useState(search);
  const lastEdit = useRef();
  const isUnderWay = () => lastEdit.current?.from === location.search;
  const latest = () => new URLSearchParams(isUnderWay() ? lastEdit.current.to : location.search);
  useEffect(() => {
    if (!isUnderWay()) lastEdit.current = undefined;
    setAddress(latest());
  }, [search]);
  const edit = (edited) => {
    const next = edited(latest());
    lastEdit.current = { from: location.search, to: next };
    setAddress(next);
    setSearch(next, { replace: true });
  };
  return [address, edit];
}

/** Airflow mounts a newly loaded plugin again when the address first changes, which would drop half-typed text. */
export function afterRemount(render) {
  let hasRemounted = false;
  return function AfterRemount(props) {
    const [search, setSearch] = useSearchParams();
    useEffect(() => {
      if (!hasRemounted) setSearch(search, { replace: true });
      hasRemounted = true;
    }, []);
    return hasRemounted ? render(props) : loading();
  };
}
