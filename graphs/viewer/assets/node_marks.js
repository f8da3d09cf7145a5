// Each family of components has a mark of its own, which differs in shape as well as in colour.

import { ATTENTION, FAINT, INK } from "./colours.js";

const GREY = "#49525e";
const BLUE = "#0072b2";

// A shape is its outline, given half of its width and half of its height.
const rounded = (radius) => (w, h) => {
  const r = Math.min(radius, h, w);
  const corner = (x, y) => `a${r} ${r} 0 0 1 ${x * r} ${y * r}`;
  return `M${r - w} ${-h}H${w - r}${corner(1, 1)}V${h - r}${corner(-1, 1)}H${r - w}${corner(-1, -1)}V${r - h}${corner(1, -1)}z`;
};
const polygon = (points) => (w, h) => `M${points(w, h, Math.min(w / 2, 6)).join(" ")}z`;
const square = polygon((w, h) => [-w, -h, w, -h, w, h, -w, h]);
const pointed = polygon((w, h, c) => [-w, 0, c - w, -h, w - c, -h, w, 0, w - c, h, c - w, h]);
const slanted = polygon((w, h, c) => [c - w, -h, w, -h, w - c, h, -w, h]);
const arrow = polygon((w, h, c) => [-w, -h, w - c, -h, w, 0, w - c, h, -w, h, c - w, 0]);
const tag = polygon((w, h, c) => [-w, 0, c - w, -h, w, -h, w, h, c - w, h]);
const cut = polygon((w, h, c) => [c - w, -h, w - c, -h, w, c - h, w, h, -w, h, -w, c - h]);
const stacked = (w, h) => `${tag(w, h)}M${w - 3} ${-h}V${h}`;

const mark = (title, shape, fill, stroke, meaning, more = {}) => ({
  title,
  shape,
  meaning,
  style: { fill, stroke, ...more },
});

const MARKS = {
  head: mark(
    "head ← its key",
    pointed,
    "#f6ecf8",
    ATTENTION,
    "What one head writes here, from what it reads.",
  ),
  mlp: mark("MLP", square, "#eef0f3", GREY, "What the neurons of one MLP write here, added up."),
  expert: mark(
    "expert",
    square,
    "#fdf3e3",
    GREY,
    "What one chosen expert writes here. Its activation is the weight that the router gave it.",
  ),
  neuron: mark("neuron", rounded(16), "#fff", GREY, "One neuron of an MLP."),
  feature: mark(
    "feature",
    rounded(5),
    "#fff",
    GREY,
    "A feature that a dictionary of the residual stream learned.",
  ),
  token: mark(
    "token feature",
    tag,
    "#e3f1fb",
    BLUE,
    "A direction that was measured by running the model. It says which token or position, not what was made of it.",
  ),
  class: mark(
    "token class",
    stacked,
    "#c9e4f7",
    BLUE,
    "A part of a token's direction that like tokens share.",
  ),
  transcoder: mark("MLP feature", slanted, "#f1f7dc", "#5c7310", "A feature of what one MLP writes."),
  attention: mark(
    "attention feature",
    cut,
    "#f6ecf8",
    ATTENTION,
    "A feature of what one block's heads write.",
  ),
  multiToken: mark(
    "multi-token feature",
    arrow,
    "#f6ecf8",
    ATTENTION,
    "A feature that fires at a source token, is carried by a mix of heads, and is written here.",
  ),
  rest: mark(
    "sum of the rest",
    square,
    "#fff",
    GREY,
    "Smaller parts that are not listed one by one, added up.",
  ),
  error: mark(
    "error",
    pointed,
    "#e4e6ea",
    FAINT,
    "What the dictionary misses here. It has no meaning of its own.",
    {
      "stroke-dasharray": "4 2",
    },
  ),
  constant: mark("bias or sink", square, "#fff", FAINT, "A part that is the same in every prompt.", {
    "stroke-dasharray": "1.5 2",
  }),
  embedding: mark("embedding", square, "#d8f0e6", "#00795a", "What the model starts from at this position."),
  supernode: mark("supernode", rounded(5), "#fdf0c8", INK, "Nodes that were grouped.", {
    "stroke-width": 2.2,
  }),
  output: mark("output", square, INK, INK, "What this graph explains."),
};

const KINDS = {
  head: ["head", "head_key"],
  mlp: ["mlp", "mlp_rest"],
  expert: ["expert", "expert_rest"],
  token: ["on", "after", "on_token", "after_token", "position_feature", "says"],
  class: ["on_class", "after_class"],
  transcoder: ["mlp_feature"],
  attention: ["attn_feature"],
  rest: ["attn_rest", "skip", "rest"],
  error: ["error", "attn_error", "mlp_error"],
  constant: ["bias", "sink"],
  embedding: ["token", "position", "distance"],
  neuron: ["neuron"],
  feature: ["feature"],
  supernode: ["supernode"],
};
const FAMILY = new Map(
  Object.entries(KINDS).flatMap(([family, kinds]) => kinds.map((kind) => [kind, family])),
);

/** `sublayers` are those of a graph's provenance, which tell an attention SAE from a multi-token transcoder. */
export function markOf(kind, sublayers = []) {
  const isCarried = sublayers.some(({ dictionary }) => dictionary === "multi-token transcoder");
  return MARKS[kind === "attn_feature" && isCarried ? "multiToken" : (FAMILY.get(kind) ?? "output")];
}
