// The tabs and the panel beside the graph.

import { button, h, hint } from "./dom.js";
import { edgePanel } from "./edge_panel.js";
import { nodePanel } from "./node_panel.js";
import { overviewPanel } from "./overview_panel.js";
import { qkPanel } from "./qk_panel.js";
import { steeringPanel } from "./steering_panel.js";

export const PANELS = {
  overview: ["Overview", overviewPanel],
  node: ["Node", nodePanel],
  edge: ["Edge", edgePanel],
  qk: ["QK", qkPanel],
  steering: ["Steering", steeringPanel],
};

export class Side {
  constructor(app) {
    this.app = app;
    this.tabs = Object.entries(PANELS).map(([tab, [title]]) =>
      button(title, () => app.update({ tab }), { role: "tab", "data-tab": tab }),
    );
    this.panel = h("div", { class: "panel", role: "tabpanel" });
    this.element = h("aside", {}, h("nav", { role: "tablist" }, this.tabs), this.panel);
  }

  /** An answer that comes after a later request's is dropped. */
  async draw() {
    const { app, panel } = this;
    const { tab } = app.state;
    const turn = Symbol();
    this.turn = turn;
    for (const own of this.tabs) own.setAttribute("aria-selected", own.dataset.tab === tab);
    panel.setAttribute("aria-busy", true);
    const content = await (async () => PANELS[tab][1](app))().catch((error) => hint(error.message));
    if (this.turn !== turn) return;
    const focusable = () => [...panel.querySelectorAll("button, input, select, textarea")];
    const [stays, focused, scrolled] = [
      panel.dataset.tab === tab,
      focusable().indexOf(document.activeElement),
      panel.scrollTop,
    ];
    panel.replaceChildren(h("div", {}, content));
    if (focused >= 0)
      (stays ? focusable()[focused] : this.tabs.find((own) => own.dataset.tab === tab))?.focus({
        preventScroll: true,
      });
    app.tooltip.hide();
    panel.scrollTop = stays && tab !== "node" ? scrolled : 0;
    panel.dataset.tab = tab;
    panel.removeAttribute("aria-busy");
  }
}
