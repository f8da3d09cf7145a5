// What a feature or a neuron fires on and promotes, in the node panel and on hover.

import { h, hint, section } from "./dom.js";
import { kindOf } from "./kinds.js";
import { row } from "./unpack.js";
import { brief, isAutomatic, percent, quote, signed, unplaced } from "./words.js";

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

export function labelOf(app, { name, label }) {
  const own = app.work.labels.get(name) ?? label;
  return h("span", { class: isAutomatic(own) ? "label automatic" : "label" }, brief(own));
}

/** A component by its label and name. It shows its card on hover, and on a click opens it or does `action`. */
export function chip(app, component, action = null) {
  const show = () => app.tooltip.show(element, () => featureCard(app, component));
  const hide = () => app.tooltip.hide();
  const open = app.knows(component.name) ? () => app.openNode(component.name) : show;
  const events = {
    onpointerenter: show,
    onfocus: show,
    onpointerleave: hide,
    onblur: hide,
    onclick: action ?? open,
  };
  const element = h(
    "button",
    { type: "button", class: "chip", ...events },
    labelOf(app, component),
    h("code", {}, component.name),
  );
  return element;
}

export function featureCard(app, component) {
  const note = app.work.notes.get(component.name);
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
    note && h("p", { class: "note" }, note),
    description(app.graph, component.name, HOVERED_EXAMPLES),
  );
}

/** The heads that carry most of a multi-token feature. */
function carriers(name, shares) {
  const layer = name.slice(1, name.indexOf(":"));
  const ranked = [...shares.entries()].filter(([, share]) => share).sort((a, b) => b[1] - a[1]);
  const entry = ([head, share]) => h("span", {}, `${layer}.${head}`, h("small", {}, percent(share)));
  return (
    ranked.length > 0 && h("p", { class: "tokens" }, h("b", {}, "carried by"), ranked.slice(0, 4).map(entry))
  );
}

export function description(graph, name, mostExamples = Infinity) {
  const { table, i } = graph.features.get(unplaced(name)) ?? {};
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
  if (["on_token", "after_token"].includes(kindOf(name)))
    return [
      related("much like") || hint("This is the token's own part. What it shares with others is in classes."),
      hint(
        "It was measured by running the model on the token. It says which token, not what was made of it.",
      ),
    ];
  return [
    related("members"),
    list("driven by", "driving_tokens", "driving_scores", (score) => `${score.toFixed(1)}σ`),
    list("fires on", "on_tokens", "on_shares", percent),
    list("after", "after_tokens", "after_shares", percent),
    list("arrives at", "destination_tokens", "destination_shares", percent),
    carriers(name, [...row(table.head_shares, i)]),
    list("promotes", "promoted_tokens", "promoted_logits", signed),
    list("suppresses", "suppressed_tokens", "suppressed_logits", signed),
    isScanned
      ? section(
          `Examples (it fires on ${(100 * table.density[i]).toPrecision(2)}% of tokens)`,
          examples.length
            ? examples.map(([j]) => example(table, i, j))
            : hint("It never fired in the text that was scanned."),
        )
      : hint("These come from the weights. `qktrace features --scan` finds examples for later graphs."),
  ];
}

function example(table, i, j) {
  const [tokens, shades] = [table.example_tokens, table.example_shades].map((own) => row(row(own, i), j));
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
