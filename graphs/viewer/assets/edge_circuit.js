// A task's circuit of edges. The drawings are those of `qktrace edges --plot`, at a few sizes.

import { button, download, h, hint } from "./dom.js";

const FIRST = 40; // edges

export function edgeCircuit(drawings) {
  const image = h("img", { class: "circuit" });
  const count = h("output");
  const start = Math.max(
    0,
    drawings.findLastIndex(({ edges }) => edges <= FIRST),
  );
  const limits = { min: 0, max: drawings.length - 1, value: start };
  const slider = h("input", {
    type: "range",
    ...limits,
    "aria-label": "Edges of the circuit",
    oninput: show,
  });
  const save = () => download("circuit.svg", "image/svg+xml", drawings[slider.value].svg);

  function show() {
    const { edges, svg } = drawings[slider.value];
    image.src = `data:image/svg+xml,${encodeURIComponent(svg)}`;
    image.alt = `The circuit of the first ${edges} edges`;
    count.value = `${edges} edges`;
  }

  show();
  return h(
    "div",
    { class: "edge-circuit" },
    h("h3", {}, "The circuit of edges", slider, count, button("Save the circuit", save, { class: "link" })),
    image,
    hint("A wider line has more effect, and a crossed one works against the answer."),
  );
}
