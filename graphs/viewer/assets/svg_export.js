// Saving a drawing as an SVG file for a paper.

import { button, download, svg } from "./dom.js";
import { layOut, squeeze } from "./layout.js";
import { drawLegend, entriesOf } from "./legend.js";
import { drawEdges, drawNodes, placeBadges } from "./picture.js";
import { COLUMN, FONT } from "./text_width.js";

const POINTS = 234; // across a column
const PAGE = 9; // inches
const NARROWING = [136, 104, 76].map((width) => ({ width, across: 1, lines: Infinity }));

function save(name, height, children) {
  const size = { width: `${POINTS}pt`, height: `${Math.ceil((height * POINTS) / COLUMN)}pt` };
  const file = svg(
    "svg",
    { ...size, viewBox: `0 0 ${COLUMN} ${height}`, "font-family": FONT },
    svg("rect", { width: COLUMN, height, fill: "#fff" }),
    children,
  );
  file.setAttributeNS("http://www.w3.org/XML/1998/namespace", "xml:space", "preserve");
  download(name, "image/svg+xml", new XMLSerializer().serializeToString(file));
}

/** For a chart that is drawn at a column's width already. */
export function saveButton(title, name, chart) {
  const copy = () => [...chart.children].map((child) => child.cloneNode(true));
  return button(title, () => save(name, chart.viewBox.baseVal.height, copy()), { class: "link" });
}

/** The graph is laid out again for a column, with every label whole. */
export function saveGraph(app) {
  const items = [...app.view.items.values()];
  const shown = items.map((item) => item.words);
  const strips = app.pane.badges.map((badge) => app.graph.levelOf(badge));
  const laidOut = (style, wordsOf) => {
    for (const item of items) item.words = wordsOf(item);
    return layOut(items, {
      ...app.pane.settings(),
      strips,
      style,
      labelled: true,
      room: { width: COLUMN, height: 0 },
    });
  };
  const fits = NARROWING.find((style) => laidOut(style, (item) => item.wholeWords).width <= COLUMN + 0.5);
  // A squeezed node reaches over other positions, and so names its own.
  const placed = (item) => (fits || item.isLogit ? item.wholeWords : `${item.wholeWords} @${item.position}`);
  const layout = laidOut(fits ?? NARROWING[1], placed);
  if (!fits) squeeze(layout, items, COLUMN);
  const badges = placeBadges(app, layout);
  const legend = drawLegend(entriesOf(app, badges), COLUMN);
  save("graph.svg", Math.ceil(layout.height + legend.height), [
    drawEdges(app, layout, badges),
    drawNodes(app, badges),
    svg("g", { transform: `translate(0 ${layout.height})` }, legend.drawing),
  ]);
  for (const [i, item] of items.entries()) item.words = shown[i];
  const inches = (layout.height * POINTS) / COLUMN / 72;
  return inches > PAGE
    ? `The saved graph is ${inches.toFixed(0)} inches tall. Draw fewer nodes to fit a page.`
    : "";
}
