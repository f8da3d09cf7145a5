// Finding a node, a supernode or a head by its name, its label or its note.

import { chip, headButton } from "./cards.js";
import { button, h, hint } from "./dom.js";

const FOUND = 8;

export class Search {
  constructor(app) {
    Object.assign(this, { app, listed: FOUND });
    this.results = h("div", { class: "results", hidden: true });
    const find = () => this.find(FOUND);
    const onkeydown = (event) => {
      const first = this.results.querySelector("button");
      if (event.key === "Enter") first?.click();
      if (event.key === "ArrowDown") first?.focus();
    };
    const attributes = { type: "search", placeholder: "Search  /", "aria-label": "Search nodes and heads" };
    this.input = h("input", { ...attributes, oninput: find, onfocus: find, onkeydown });
    const onfocusout = (event) => this.element.contains(event.relatedTarget) || this.close();
    this.element = h("div", { class: "search", onfocusout }, this.input, this.results);
    // A press must not take the focus away, which would close the list before the click.
    this.results.addEventListener("pointerdown", (event) => event.preventDefault());
    this.results.addEventListener("click", (event) => event.target.closest(".chip, .head") && this.done());
  }

  close() {
    this.results.hidden = true;
  }

  done() {
    this.input.value = "";
    this.app.board.area.focus();
  }

  /** An exact name comes first. */
  matches(wanted) {
    const { app } = this;
    const { graph, work, terms, state } = app;
    const has = (texts) => texts.some((text) => text?.toLowerCase().includes(wanted));
    const names = [...work.supernodes.keys(), ...state.order.map((row) => graph.nodes.name[row])].filter(
      (name) =>
        has([
          name,
          name.replace(/:(on|after)c?\d+@/, ":$1@").replace(/k\d+@/, "@"),
          app.component(name).label,
          work.labels.get(name),
          work.notes.get(name),
        ]),
    );
    const isExact = (name) => name.toLowerCase() === wanted;
    const head = wanted.replace(/^head\s*/, "");
    const isHead = /^\d+\.\d+$/.test(head);
    const looks = terms.looks.filter((look) =>
      isHead ? look.head === head : has([`head ${graph.headName(look.head)}`]),
    );
    const unstored =
      isHead && !looks.length ? [terms.lookOf(head, graph.info.provenance.position) ?? []].flat() : [];
    const node = (name) => () => chip(app, app.component(name));
    const look =
      ({ head, query, key }) =>
      () =>
        h(
          "div",
          { class: "look" },
          headButton(app, { head, query, key }),
          ` from ${graph.place(query)}`,
          key !== null && ` to ${graph.place(key)}`,
        );
    const heads = [...looks, ...unstored].map(look);
    const nodes = names.filter((name) => !isExact(name)).map(node);
    return [...names.filter(isExact).map(node), ...(isHead ? [...heads, ...nodes] : [...nodes, ...heads])];
  }

  find(listed) {
    const wanted = this.input.value.trim().toLowerCase();
    const found = wanted ? this.matches(wanted) : [];
    const more = () => {
      this.input.focus();
      this.find(listed + 4 * FOUND);
    };
    const last =
      found.length > listed
        ? button(`Show more of the ${found.length}`, more, { class: "link" })
        : !found.length && hint("No node or head matches.");
    this.results.replaceChildren(...found.slice(0, listed).map((build) => build()), last || "");
    this.results.hidden = !wanted;
  }
}
