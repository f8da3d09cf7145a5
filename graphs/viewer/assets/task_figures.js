// A task's pictures: the maps of heads and of patches, the faithfulness curves, and the circuit at a chosen size.
import { button, choice, h, hint } from "./dom.js";
import { figure } from "./figure.js";
import { explained } from "./server.js";

const SWEEPS = { heads: "each head", stream: "the stream", mlps: "each MLP" };

export class TaskFigures {
  /** `headSpot` gives the attributes of a head's button, and `drawn` is told when there are new ones. */
  constructor({ maps, curves, circuits }, server, headSpot, drawn) {
    Object.assign(this, { maps, circuits, server, headSpot, drawn });
    const size = (edges) => {
      const index = circuits[0].sizes.findIndex((drawing) => drawing.edges === edges);
      const onclick = () => this.showCircuit(0, index);
      return { "data-edges": edges, "aria-label": `${edges} edges`, hidden: index < 0, onclick };
    };
    this.curves = Object.entries(curves).map(([unit, drawing]) => figure(drawing, `curve-of-${unit}`, size));
    this.curves.sort((a, b) => b.matches(".curve-of-edges") - a.matches(".curve-of-edges"));
    this.map = h("div");
    this.circuit = h("div", { class: "middle" });
  }

  start() {
    this.showMap(0);
    if (this.circuits.length) this.showCircuit(0);
    else this.circuit.append(hint("This task followed no leading heads, so it has no circuit to draw."));
  }

  showMap(index) {
    const titles = this.maps.map(({ title }, i) => [i, title]);
    const status = h("span", { role: "alert" });
    const sweep = ([each, words]) => button(words, () => this.patch(each, status));
    const more = this.server.live
      ? ["Patch ", Object.entries(SWEEPS).map((entry) => [sweep(entry), " "]), status]
      : titles.length === 1 && [
          "For maps of real patches: ",
          h("code", {}, "qktrace patch TASK --each heads --out TASK"),
        ];
    this.map.replaceChildren(
      h(
        "div",
        { class: "controls" },
        titles.length > 1 && choice("Map", titles, index, (i) => this.showMap(i)),
        hint(more),
      ),
      figure(this.maps[index], "map", this.headSpot),
    );
    this.drawn();
  }

  async patch(each, status) {
    if (this.isPatching) return;
    this.isPatching = true;
    status.replaceChildren(h("progress", { "aria-label": "Patching" }), " This may take minutes.");
    try {
      const drawing = await this.server.ask("patchings", { each });
      this.maps = [...this.maps.filter(({ title }) => title !== drawing.title), drawing];
      this.showMap(this.maps.length - 1);
    } catch (error) {
      status.textContent = explained(error);
    }
    this.isPatching = false;
  }

  showCircuit(kind, index) {
    const { sizes, usual } = this.circuits[kind];
    const [count, picture] = [h("output"), h("div")];
    const show = () => {
      const drawing = sizes[slider.value];
      count.value = `${drawing.edges} edges`;
      picture.replaceChildren(figure(drawing, "circuit", this.headSpot));
      for (const point of this.curves[0]?.querySelectorAll("[data-edges]") ?? [])
        point.classList.toggle("current", kind === 0 && Number(point.dataset.edges) === drawing.edges);
      this.drawn();
    };
    const range = {
      min: 0,
      max: sizes.length - 1,
      value: index ?? sizes.findIndex(({ edges }) => edges === usual),
    };
    const slider = h("input", {
      type: "range",
      ...range,
      "aria-label": "Edges of the circuit",
      oninput: show,
    });
    const kinds = this.circuits.map(({ title }, i) => [i, title]);
    const title =
      kinds.length > 1 ? choice("Circuit of", kinds, kind, (i) => this.showCircuit(i)) : "The circuit";
    this.circuit.replaceChildren(h("h3", {}, title, slider, count), picture);
    show();
  }
}
