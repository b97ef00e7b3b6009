// One chart, drawn by Plotly. It is large, so it is fetched only once there is something to draw.
import { h, notice, ui, useEffect, useRef, useState } from "./common.js";

// These read well on both of Airflow's backgrounds.
export const COLORS = [
  "#3b82f6",
  "#f97316",
  "#10b981",
  "#d946ef",
  "#eab308",
  "#ef4444",
  "#06b6d4",
  "#8b5cf6",
  "#84cc16",
  "#94a3b8",
];
const THEMES = {
  light: { text: "#3d5873", grid: "rgba(61, 88, 115, 0.15)", paper: "#ffffff" },
  dark: { text: "#c7cfd8", grid: "rgba(199, 207, 216, 0.15)", paper: "#1b2a3a" },
};

let plotly;
function loadPlotly() {
  plotly ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: new URL("plotly.js", import.meta.url) });
    script.onload = () => resolve(globalThis.Plotly);
    script.onerror = () => {
      plotly = undefined;
      reject(new Error("The charts cannot be loaded. Check that plotly is installed on the API server."));
    };
    document.head.append(script);
  });
  return plotly;
}

function useTheme() {
  const read = () => (document.documentElement.classList.contains("dark") ? "dark" : "light");
  const [name, setName] = useState(read);
  useEffect(() => {
    const observer = new MutationObserver(() => setName(read()));
    observer.observe(document.documentElement, { attributeFilter: ["class"] });
    return () => observer.disconnect();
  }, []);
  return THEMES[name];
}

/** Plotly reads a few HTML tags in its labels. */
export const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function layoutOf(node, theme, { x = {}, y = {}, ...rest }) {
  const axis = { gridcolor: theme.grid, zeroline: false, automargin: true, exponentformat: "e" };
  return {
    margin: { l: 40, r: 8, t: 8, b: 32 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: theme.text, family: getComputedStyle(node).fontFamily, size: 11 },
    xaxis: { ...axis, ...x },
    yaxis: { ...axis, hoverformat: ".8~g", ...y },
    hovermode: "closest",
    hoverdistance: -1,
    hoverlabel: { bgcolor: theme.paper, bordercolor: theme.grid, font: { color: theme.text, size: 11 }, align: "left" },
    showlegend: false,
    uirevision: JSON.stringify([x, y]), // a zoom survives new points
    ...rest,
  };
}

/** `traces` are Plotly's. `layout` is too, with `x` and `y` for the axes. `attributes` go on the element. */
export function Plot({ traces, layout, attributes }) {
  const node = useRef();
  const theme = useTheme();
  const [{ Plotly, error }, setLoaded] = useState({});
  useEffect(() => {
    loadPlotly().then(
      (Plotly) => setLoaded({ Plotly }),
      (error) => setLoaded({ error }),
    );
  }, []);
  useEffect(() => {
    Plotly?.react(node.current, traces, layoutOf(node.current, theme, layout), {
      displayModeBar: false,
      showTips: false,
    });
  }, [Plotly, JSON.stringify([traces, layout]), theme]);
  useEffect(() => {
    if (!Plotly) return undefined;
    const element = node.current;
    const observer = new ResizeObserver(() => element.offsetParent && Plotly.Plots.resize(element));
    observer.observe(element);
    return () => {
      observer.disconnect();
      Plotly.purge(element);
    };
  }, [Plotly]);
  if (error) return notice("error", error.message);
  // A label near an edge may reach past the chart.
  return h(
    ui.Box,
    { css: { "& svg.main-svg": { overflow: "visible" } } },
    h("div", { ref: node, ...attributes, style: { height: 180 } }),
  );
}

export function legend(items) {
  const swatch = (color) =>
    h(ui.Box, { as: "span", w: 2.5, h: 2.5, borderRadius: "full", flex: "none", style: { background: color } });
  const entries = items.map(({ label, color }) => h(ui.HStack, { whiteSpace: "pre" }, swatch(color), label));
  return h(ui.HStack, { wrap: "wrap", columnGap: 5, rowGap: 1, fontSize: "xs" }, ...entries);
}
