// A task: whether the model does it, its heads, each leading head's account, and how faithful circuits are.

import { button, choice, h, hint, section, table } from "./dom.js";
import { Server } from "./server.js";
import { curve, headMap, meanCircuit } from "./task_charts.js";
import { percent, quote, signed } from "./words.js";

const PAIRS = 5;
const WRITERS = 3;
const FEATURES = 12;

export class TaskPage {
  constructor(source, openExample) {
    const { task } = source;
    this.task = task;
    this.places = new Map(task.places.map((place) => [place.name, place]));
    this.account = h("section", { class: "account", "aria-live": "polite" });
    const server = new Server(source.server, source.identity);
    this.element = h(
      "div",
      { class: "task" },
      h(
        "div",
        { class: "controls" },
        h("h1", {}, "qktrace"),
        h("h2", { class: "prompt" }, this.verdict()),
        server.files.length > 1 &&
          choice("File", [...server.files.entries()], server.graph, (graph) => server.open(graph)),
        button("Open the example's graph", openExample),
      ),
      this.facts(source.info),
      h(
        "div",
        { class: "columns" },
        h(
          "div",
          {},
          section(
            `Mean effect of each head over ${task.chosen_on} prompts`,
            headMap(task, (head) => this.show(head)),
          ),
          this.curves(),
        ),
        h("div", {}, this.account, this.circuits(), this.features(), this.legend()),
      ),
    );
    this.show(task.heads[0].head);
  }

  get baseline() {
    return this.task.baseline === "twin" ? "the twins" : "the task's mean";
  }

  verdict() {
    const { right, prompts, rule } = this.task.metric;
    return `The model does the task on ${right} of ${prompts} prompts, where ${rule}.`;
  }

  facts(info) {
    const { metric, warnings, skipped, unit, steps } = this.task;
    const rows = Object.entries(skipped);
    return [
      h(
        "p",
        {},
        `The metric is ${signed(metric.prompt)} on the prompts and ${signed(metric.twin)} on ${this.baseline}. `,
        `For the example ${quote(info.tokens.slice(1).join("").slice(-200))} it is ${metric.description}. `,
        `Effects are by ${steps ? `gradients integrated over ${steps} steps` : "the gradient on each prompt"}.`,
      ),
      warnings.map((warning) => h("p", { class: "warning" }, warning)),
      rows.length > 0 &&
        h("p", { class: "warning" }, `Rows passed over: ${rows.length}. On ${unit} ${rows[0].join(": ")}`),
    ];
  }

  curves() {
    const { faithfulness, feature_faithfulness: ofFeatures, circuits, held_out: n } = this.task;
    const named = (isOfFeatures) => circuits.filter((own) => (own.alone !== null) === isOfFeatures);
    const line = (name, points, size, value, error) => ({
      name,
      points: points.map((own) => ({ size: own[size], value: own[value], error: own[error] })),
    });
    return [
      faithfulness.length > 0 &&
        section(
          `Faithfulness of the top heads, on ${n} held-out prompts`,
          curve([line("heads", faithfulness, "heads", "value", "error")], named(false), "heads kept"),
        ),
      ofFeatures.length > 0 &&
        section(
          "Faithfulness of the top features",
          curve(
            [
              line("with the errors", ofFeatures, "features", "value", "error"),
              line("alone", ofFeatures, "features", "alone", "alone_error"),
            ],
            named(true),
            "features kept",
          ),
        ),
      circuits.map(({ members, value }) =>
        hint(`◆ ${value === null ? "No value" : value.toFixed(2)} with ${members.join(" ")}`),
      ),
    ];
  }

  show(head) {
    const row = this.task.heads.find((own) => own.head === head);
    const account = this.task.accounts.find((own) => own.head === head);
    for (const cell of this.element.querySelectorAll("[data-head]"))
      cell.classList.toggle("current", cell.dataset.head === head);
    const patched = row.patched === null ? "" : `, and ${signed(row.patched)} when it alone is patched`;
    this.account.replaceChildren(
      h(
        "div",
        {},
        h("h2", {}, `Head ${head}: effect ${signed(row.effect)}${patched}`),
        hint(
          `The spread is ${row.spread.toPrecision(2)}, and ${percent(row.agreement)} of the prompts have that sign. `,
          row.roles.length > 0 && `On test text its role is ${row.roles.join(", ")}.`,
        ),
        account
          ? this.details(account)
          : hint(
              `Most of it is at ${this.places.get(row.place).label}. `,
              "Only the leading heads, which have a frame, were followed further. Raise --leading for more.",
            ),
      ),
    );
  }

  details({ in_short: sentences, looks, routes, terms, query }) {
    const writers = (route) =>
      route.writers
        .slice(0, WRITERS)
        .map((own) => `${own.label} at [${own.place}] ${signed(own.effect)}`)
        .join(", ");
    const side = (name, label) => (/:f\d+$/.test(name) ? `${name} ${label}` : label);
    const pair = (own) => [
      percent(own.share),
      signed(own.mean),
      side(own.query, own.query_label),
      side(own.key, own.key_label) + (own.on_rivals ? " (lowers the other keys)" : ""),
    ];
    return [
      sentences.map((sentence) => h("p", {}, sentence)),
      table(
        [`from [${query}] it looks at`, ">attention", `>in ${this.baseline}`, ">effect"],
        looks.map((own) => [
          this.places.get(own.key).label,
          own.attention.toFixed(2),
          own.twin_attention.toFixed(2),
          signed(own.effect),
        ]),
      ),
      table(
        ["through its", ">effect", "from"],
        routes.map((own) => [own.side, signed(own.effect), writers(own)]),
      ),
      terms.map(({ basis, pairs }) =>
        table(
          [">prompts", ">term", `query ${basis === "writes" ? "writer" : "feature"}`, "key"],
          pairs.slice(0, PAIRS).map(pair),
          { class: "pairs" },
        ),
      ),
    ];
  }

  circuits() {
    const titles = { writes: "heads and MLPs", features: "features" };
    return Object.entries(titles)
      .filter(([basis]) => this.task.nodes.some((own) => own.basis === basis))
      .map(([basis, title]) =>
        section(
          `The mean circuit of ${title}, by place`,
          h(
            "div",
            { class: "wide" },
            meanCircuit(this.task, basis, (head) => {
              this.show(head);
              this.account.scrollIntoView();
            }),
          ),
          hint(
            "Blue raises the metric and orange lowers it. A dashed edge enters a query, and a dotted one a key.",
          ),
        ),
      );
  }

  features() {
    const rows = this.task.features.slice(0, FEATURES);
    return (
      rows.length > 0 &&
      section(
        "Features, by the size of their mean effect",
        table(
          ["feature", "label", ">effect"],
          rows.map((own) => [own.name, own.label, signed(own.effect)]),
        ),
      )
    );
  }

  legend() {
    const used = new Set(this.task.nodes.map((own) => own.place));
    for (const { query, key } of this.task.accounts) used.add(query).add(key);
    const rows = this.task.places.filter((own) => used.has(own.name));
    return (
      rows.length > 0 &&
      section(
        "Places: the positions that are matched from prompt to prompt",
        table(
          ["place", ">prompts", "meaning"],
          rows.map((own) => [own.label, own.prompts, own.meaning]),
        ),
      )
    );
  }
}
