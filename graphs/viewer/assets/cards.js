// What a feature or a neuron fires on and promotes, in the node panel and on hover.

import { button, h, hint, prose, section, svg } from "./dom.js";
import { markSymbol } from "./legend.js";
import { markOf } from "./node_marks.js";
import { row } from "./unpack.js";
import { percent, quote, signed } from "./words.js";

const HOVERED_EXAMPLES = 3;

export class Tooltip {
  element = h("div", { class: "tooltip", role: "tooltip", hidden: true });

  show(anchor, content) {
    if (this.anchor === anchor) return;
    this.anchor = anchor;
    this.element.replaceChildren(content());
    this.element.hidden = false;
    const [box, { offsetWidth: width, offsetHeight: height }] = [
      anchor.getBoundingClientRect(),
      this.element,
    ];
    const beside = anchor.closest(".panel")?.getBoundingClientRect() ?? box;
    const left = beside.right + width + 12 < innerWidth ? beside.right + 8 : beside.left - width - 8;
    const top = Math.min(box.top, innerHeight - height - 8);
    Object.assign(this.element.style, { left: `${Math.max(0, left)}px`, top: `${Math.max(0, top)}px` });
  }

  hide() {
    this.anchor = null;
    this.element.hidden = true;
  }
}

export function labelOf(app, { name, label, isAutomatic }) {
  const given = app.annotations.labels.get(name);
  return h("span", { class: isAutomatic && !given ? "label automatic" : "label" }, prose(given ?? label));
}

/** A component by its label and name. It shows its card on hover, and opens it on a click. */
export function chip(app, component) {
  const show = () => app.tooltip.show(element, () => featureCard(app, component));
  const hide = () => app.tooltip.hide();
  const events = {
    onpointerenter: show,
    onfocus: show,
    onpointerleave: hide,
    onblur: hide,
    onclick: () => app.openComponent(component),
  };
  const element = h(
    "button",
    { type: "button", class: "chip", ...events },
    labelOf(app, component),
    h("code", {}, component.name),
  );
  return element;
}

/** A head at a pair of positions. It is a button only if its terms can be shown, by default the plain ones. */
export function headButton(app, { head, query, key }, terms = { head, query, key }) {
  const name = app.graph.headName(head);
  if (!app.terms.canGet({ head, query, key })) return h("span", { class: "bare-head" }, name);
  return button(name, () => app.openTerms(terms), { class: "head", "data-head": head });
}

/** From a head's write to that head's own terms, at the key that the write's label names. */
export function writerButton(app, { kind, layer, index, position: query, key, read }) {
  const head = `${layer}.${index}`;
  const look = { head, query, key: kind === "head_key" ? key : read, versus: "strongest" };
  if (!["head", "head_key"].includes(kind) || look.key < 0 || !app.terms.canGet(look)) return null;
  return button(`Why ${head} attends`, () => app.openTerms(look), { class: "link", "data-writer": head });
}

/** The mark of a component's family, and what that family is. */
export function familyLine({ graph }, { kind }) {
  const mark = markOf(kind, graph.info.provenance.sublayers);
  const symbol = svg("svg", { width: 24, height: 14, viewBox: "-1 -7 24 14" }, markSymbol(mark));
  return h("p", { class: "hint family" }, symbol, mark.meaning);
}

export function featureCard(app, component) {
  const note = app.annotations.notes.get(component.name);
  return h(
    "div",
    {},
    h("h2", {}, labelOf(app, component)),
    h(
      "code",
      {},
      component.name,
      component.activation && component.activation !== 1
        ? `, activation ${component.activation.toPrecision(3)}`
        : "",
    ),
    familyLine(app, component),
    note && h("p", { class: "note" }, note),
    description(app.graph, component, HOVERED_EXAMPLES),
  );
}

/** The heads that carry most of a multi-token feature. */
function carriers(layer, shares) {
  const ranked = [...shares.entries()].filter(([, share]) => share).sort((a, b) => b[1] - a[1]);
  const entry = ([head, share]) => h("span", {}, `${layer}.${head}`, h("small", {}, percent(share)));
  return (
    ranked.length > 0 && h("p", { class: "tokens" }, h("b", {}, "carried by"), ranked.slice(0, 4).map(entry))
  );
}

export function description(graph, { unit, kind, layer }, mostExamples = Infinity) {
  const { table, i } = graph.features.get(unit) ?? {};
  if (!table) return null;
  const list = (title, tokens, values, format) => {
    const shown = [...row(table[tokens], i)].filter((token) => token >= 0).slice(0, 5);
    const entry = (token, j) =>
      h("span", {}, quote(table.spellings[token]), h("small", {}, format(row(table[values], i)[j])));
    return shown.length > 0 && h("p", { class: "tokens" }, h("b", {}, title), shown.map(entry));
  };
  const examples = [...row(table.example_peak, i).entries()]
    .filter(([, peak]) => peak >= 0)
    .slice(0, mostExamples);
  const isScanned = table.example_peak.shape[1] > 0;
  const related = (title) => list(title, "related_tokens", "related_values", (value) => value.toFixed(2));
  if (["on_token", "after_token"].includes(kind))
    return (
      related("much like") || hint("This is the token's own part. What it shares with others is in classes.")
    );
  return [
    related("members"),
    list("driven by", "driving_tokens", "driving_scores", (score) => `${score.toFixed(1)}σ`),
    list("fires on", "on_tokens", "on_shares", percent),
    list("after", "after_tokens", "after_shares", percent),
    list("arrives at", "destination_tokens", "destination_shares", percent),
    carriers(layer, [...row(table.head_shares, i)]),
    list("promotes", "promoted_tokens", "promoted_logits", signed),
    list("suppresses", "suppressed_tokens", "suppressed_logits", signed),
    isScanned
      ? section(
          `Examples (it fires on ${(100 * table.density[i]).toPrecision(2)}% of tokens)`,
          examples.length
            ? examples.map(([j]) => example(table, i, j))
            : hint("It never fired in the text that was scanned."),
        )
      : hint(
          `${kind === "neuron" ? "These come from the weights alone. " : ""}No text has been scanned for examples.`,
        ),
  ];
}

function example(table, i, j) {
  const [tokens, shades] = [table.example_tokens, table.example_shades].map((column) =>
    row(row(column, i), j),
  );
  const [sizes, quantile] = [row(table.example_largest, i), row(table.example_quantile, i)[j]];
  const strength = sizes[j] / (Math.max(...sizes) || 1) / 255;
  const texts = table.example_texts[`${i} ${j}`];
  const shaded = (token, k) =>
    token >= 0 &&
    h(
      "span",
      { style: { background: `rgb(230 159 0 / ${0.85 * strength * shades[k]})` } },
      texts?.[k] ?? table.spellings[token],
    );
  const origin = [
    quantile < 1 && `quantile ${quantile.toFixed(2)}`,
    row(table.example_focus, i)[j] && "focus",
  ];
  return h(
    "p",
    { class: "example" },
    h("small", {}, [sizes[j].toPrecision(3), ...origin].filter(Boolean).join(", ")),
    [...tokens].map(shaded),
  );
}
