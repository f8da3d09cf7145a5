// Saving a drawing as an SVG file for a paper.

import { button, download, svg } from "./dom.js";
import { layOut } from "./layout.js";
import { drawLegend, entriesOf } from "./legend.js";
import { drawEdges, drawNodes, placeBadges } from "./picture.js";
import { FONT } from "./text_width.js";

const COLUMN = { centimetres: 8.5, points: 241 };
const WIDTHS = { least: 400, most: 480 }; // at which labels of 11 pixels have 6.6 and 5.5 points in a column
const NARROWING = [
  { width: 136, across: 2 },
  { width: 100, across: 2 },
  { width: 136, across: 1 },
  { width: 104, across: 1 },
];

function save(name, { width, height }, children) {
  const file = svg(
    "svg",
    { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT },
    svg("rect", { width, height, fill: "#fff" }),
    children,
  );
  file.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
  download(name, "image/svg+xml", new XMLSerializer().serializeToString(file));
}

/** For a chart that is drawn at a column's width already. */
export function saveButton(title, name, chart) {
  const copy = () => [...chart.children].map((child) => child.cloneNode(true));
  return button(title, () => save(name, chart.viewBox.baseVal, copy()), { class: "link" });
}

/** The graph is laid out again, as narrow as it can be with every label whole. It says how well that reads. */
export function saveGraph(app) {
  const items = [...app.view.items.values()];
  const shown = items.map((item) => item.words);
  for (const item of items) item.words = item.wholeWords;
  const strips = app.pane.badges.map((badge) => app.graph.levelOf(badge));
  let layout;
  for (const style of NARROWING) {
    const room = { width: WIDTHS.least, height: 0 };
    layout = layOut(items, { ...app.pane.settings(), strips, style: { ...style, lines: Infinity }, room });
    if (layout.width <= WIDTHS.most) break;
  }
  const badges = placeBadges(app, layout);
  const legend = drawLegend(entriesOf(app, badges), layout.width);
  save("graph.svg", { width: Math.ceil(layout.width), height: Math.ceil(layout.height + legend.height) }, [
    drawEdges(app, layout, badges),
    drawNodes(app, badges),
    svg("g", { transform: `translate(0 ${layout.height})` }, legend.drawing),
  ]);
  for (const [i, item] of items.entries()) item.words = shown[i];
  if (!layout.labelled) return "The saved graph has no labels, because it has so many nodes.";
  const points = (11 * COLUMN.points) / layout.width;
  const advice = points < 5.5 ? " Give it both columns, or draw fewer nodes." : "";
  return `In a column of ${COLUMN.centimetres} cm, the saved graph's labels have ${points.toFixed(1)} pt.${advice}`;
}
