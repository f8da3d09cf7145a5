// The tabs and the panel beside the graph.

import { button, h, hint } from "./dom.js";
import { edgePanel } from "./edge_panel.js";
import { nodePanel } from "./node_panel.js";
import { overviewPanel } from "./overview_panel.js";
import { qkPanel } from "./qk_panel.js";
import { explained } from "./server.js";
import { steeringPanel } from "./steering_panel.js";

export const PANELS = {
  overview: ["Overview", overviewPanel],
  node: ["Node", nodePanel],
  edge: ["Edge", edgePanel],
  qk: ["QK", qkPanel],
  steering: ["Steering", steeringPanel],
};

const WIDTHS = { least: 300, leftToGraph: 240, step: 40 };

export class SidePanel {
  constructor(app) {
    this.app = app;
    this.tabs = Object.entries(PANELS).map(([tab, [title]]) =>
      button(title, () => app.go({ tab }), { role: "tab", "data-tab": tab }),
    );
    this.back = button("‹ Back", () => app.back(), { class: "back" });
    this.folder = button("»", () => this.fold(!this.isFolded), { class: "fold" });
    this.panel = h("div", { class: "panel", role: "tabpanel" });
    const tabs = h("div", { role: "tablist" }, this.tabs);
    this.element = h("aside", {}, this.divider(), h("nav", {}, this.back, tabs, this.folder), this.panel);
    this.fold(false);
  }

  fold(isFolded) {
    this.isFolded = isFolded;
    this.element.classList.toggle("folded", isFolded);
    this.folder.textContent = isFolded ? "«" : "»";
    for (const name of ["title", "aria-label"])
      this.folder.setAttribute(name, isFolded ? "Open the panel" : "Fold the panel");
  }

  divider() {
    const resize = (width) => {
      const within = Math.max(WIDTHS.least, Math.min(innerWidth - WIDTHS.leftToGraph, width));
      this.element.style.setProperty("--width", `${within}px`);
    };
    const onkeydown = (event) => {
      const steps = { ArrowLeft: 1, ArrowRight: -1 }[event.key];
      if (steps) resize(this.element.offsetWidth + steps * WIDTHS.step);
    };
    return h("div", {
      class: "divider",
      role: "separator",
      tabindex: 0,
      "aria-label": "Resize the panel",
      onkeydown,
      onpointerdown: ({ target, pointerId }) => target.setPointerCapture(pointerId),
      onpointermove: ({ target, pointerId, clientX }) =>
        target.hasPointerCapture(pointerId) && resize(innerWidth - clientX),
    });
  }

  /** For the keyboard: the first thing that leads on from what the panel shows. */
  focus() {
    this.fold(false);
    (
      this.panel.querySelector(".parts .head, .terms .chip, [data-next]") ??
      this.panel.querySelector("button") ??
      this.tabs[0]
    ).focus();
  }

  /** An answer that comes after a later request's is dropped. `isNew` is for another subject than the last. */
  async draw(isNew = false) {
    const { app, panel } = this;
    const { tab } = app.state;
    const turn = Symbol();
    this.turn = turn;
    this.isNew ||= isNew;
    for (const other of this.tabs) other.setAttribute("aria-selected", other.dataset.tab === tab);
    this.back.disabled = app.history.length === 0;
    panel.setAttribute("aria-busy", true);
    const content = await (async () => PANELS[tab][1](app))().catch((error) => hint(explained(error)));
    if (this.turn !== turn) return;
    const focusable = () => [...panel.querySelectorAll("button, input, select, textarea")];
    const focused = focusable().indexOf(document.activeElement);
    const isByKeyboard = focused >= 0 && document.activeElement.matches(":focus-visible");
    const { selectionStart, selectionEnd } = document.activeElement;
    const scrolled = panel.scrollTop;
    // It keeps its height, or it would jump while a chart waits to be built again.
    const height = this.isNew ? null : `${panel.scrollHeight - 20}px`;
    panel.replaceChildren(h("div", { style: { minHeight: scrolled ? height : null } }, content));
    panel.scrollTop = this.isNew ? 0 : scrolled;
    app.tooltip.hide();
    if (!this.isNew) {
      const field = focusable()[focused];
      field?.focus({ preventScroll: true });
      if (field?.selectionStart != null) field.setSelectionRange(selectionStart, selectionEnd);
    } else if (isByKeyboard) this.focus();
    this.isNew = false;
    panel.dataset.tab = tab;
    panel.removeAttribute("aria-busy");
  }
}
