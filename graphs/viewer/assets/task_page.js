// A task: whether the model does it, its heads, each leading head's account, and how faithful circuits are.

import { button, h, hint, prose, section, table } from "./dom.js";
import { fileMenu } from "./header.js";
import { Server } from "./server.js";
import { TaskFigures } from "./task_figures.js";
import { percent, quote, sentence, signed } from "./words.js";

const PAIRS = 4;
const WRITERS = 3;
const FEATURES = 12;

export class TaskPage {
  constructor(source, openExample) {
    const { task } = source;
    Object.assign(this, { source, task, head: task.heads[0].head });
    this.places = new Map(task.places.map((place) => [place.name, place]));
    this.account = h("section", { class: "account", "aria-live": "polite" });
    const server = new Server(source.server, source.identity);
    this.figures = new TaskFigures(
      source.drawings,
      server,
      (head) => this.spotOf(head),
      () => this.show(this.head),
    );
    const named = task.circuits.map(({ members, value }) =>
      hint(`◆ ${value === null ? "No value" : value.toFixed(2)} with ${members.join(" ")}`),
    );
    this.element = h(
      "div",
      { class: "front task" },
      h(
        "div",
        { class: "top" },
        h("h1", {}, "qktrace"),
        h("h2", {}, this.verdict()),
        fileMenu(server),
        button("Open the example's graph", openExample),
      ),
      this.facts(source),
      h(
        "div",
        { class: "columns" },
        h("div", {}, this.figures.map, this.figures.curves, named),
        this.figures.circuit,
        h("div", {}, this.account, this.features(), this.legend()),
      ),
    );
  }

  start() {
    document.body.append(this.element);
    this.figures.start();
  }

  /** A leading head has a frame, and is in the keyboard's order. */
  spotOf(head) {
    const isLeading = this.task.accounts.some((account) => account.head === head);
    const title = `Head ${head}`;
    const looks = { class: isLeading && "leading", tabindex: !isLeading && -1, title, "aria-label": title };
    return { "data-head": head, onclick: () => this.show(head), ...looks };
  }

  get baseline() {
    return this.task.baseline === "twin" ? "the twins" : "the task's mean";
  }

  verdict() {
    const { right, prompts, rule } = this.task.metric;
    return `The model does the task on ${right} of ${prompts} prompts, where ${rule}.`;
  }

  facts({ typed, info }) {
    const { metric, warnings, skipped, unit, steps } = this.task;
    const rows = Object.entries(skipped);
    const pieces = typed[0].slice(info.provenance.first_position);
    const example = (pieces.length > 20 ? "…" : "") + pieces.slice(-20).join("");
    const problems = [
      ...warnings,
      ...rows.slice(0, 1).map((row) => `${rows.length} rows were passed over. On ${unit} ${row.join(": ")}`),
    ];
    return [
      h(
        "p",
        {},
        `The metric is ${signed(metric.prompt)} on the prompts and ${signed(metric.twin)} on ${this.baseline}. `,
        `For the example ${quote(example)} it is ${metric.description}. `,
        `Effects are by ${steps ? `gradients integrated over up to ${steps} steps` : "the gradient on each prompt"}.`,
      ),
      problems.length > 0 &&
        h(
          "details",
          { class: "warning" },
          h("summary", {}, sentence(problems[0]), problems.length > 1 && ` (${problems.length - 1} more)`),
          problems.slice(1).map((problem) => h("p", {}, sentence(problem))),
        ),
    ];
  }

  show(head) {
    this.head = head;
    const row = this.task.heads.find((other) => other.head === head);
    const account = this.task.accounts.find((other) => other.head === head);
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
              `Only the leading heads have a frame and an account. For this one, run qktrace explain with --head ${head}.`,
            ),
      ),
    );
  }

  details({ in_short: sentences, looks, routes, terms, query }) {
    const writers = (route) =>
      route.writers
        .slice(0, WRITERS)
        .map(({ label, place, effect }) => `${label} at [${place}] ${signed(effect)}`)
        .join(", ");
    const side = (name, { kind, unmarked }) => (kind === "feature" ? `${name} ${unmarked}` : unmarked);
    const pair = (term) => [
      percent(term.share),
      signed(term.mean),
      side(term.query, term.query_unit),
      side(term.key, term.key_unit) + (term.on_rivals ? " (lowers the other keys)" : ""),
    ];
    const look = ({ key, attention, twin_attention: inTwins, effect }) => [
      prose(this.places.get(key).label),
      attention.toFixed(2),
      inTwins.toFixed(2),
      signed(effect),
    ];
    return [
      sentences.map((text) => h("p", {}, prose(text))),
      terms.map(({ basis, pairs }) =>
        section(
          `QK pairs that recur, by ${basis === "writes" ? "writers" : "features"}`,
          table([">prompts", ">term", "query", "key"], pairs.slice(0, PAIRS).map(pair), { class: "pairs" }),
        ),
      ),
      section(
        `Where it looks from [${query}]`,
        table(["place", ">attention", `>${this.baseline}`, ">effect"], looks.map(look)),
      ),
      section(
        "How the effect reaches it",
        table(
          ["through", ">effect", "from"],
          routes.map((route) => [route.side, signed(route.effect), writers(route)]),
        ),
      ),
    ];
  }

  features() {
    const rows = this.task.features.slice(0, FEATURES);
    return (
      rows.length > 0 &&
      section(
        "Features, by the size of their mean effect",
        table(
          ["feature", "label", ">effect"],
          rows.map(({ name, label, effect }) => [name, label, signed(effect)]),
        ),
      )
    );
  }

  legend() {
    const used = new Set(this.task.nodes.map((node) => node.place));
    for (const { query, key } of this.task.accounts) used.add(query).add(key);
    const rows = this.task.places.filter((place) => used.has(place.name));
    return (
      rows.length > 0 &&
      section(
        "Places: the positions that are matched from prompt to prompt",
        table(
          ["place", ">prompts", "meaning"],
          rows.map(({ label, prompts, meaning }) => [
            label,
            prompts,
            meaning || "a role that the prompts name",
          ]),
        ),
      )
    );
  }
}
