// The keyboard.

import { PANELS } from "./side.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

export function listenToKeys(app) {
  const { board, toolbar, side, state } = app;
  const onNode = (action) => () => app.knows(state.node) && action(state.node);
  const actions = new Map([
    ...Object.keys(PANELS).map((tab, i) => [String(i + 1), () => app.go({ tab })]),
    ...Object.entries(ARROWS).map(([key, step]) => [key, () => board.step(...step)]),
    ...["+", "="].map((key) => [key, () => board.viewport.zoom(1.25)]),
    ["-", () => board.viewport.zoom(0.8)],
    ["0", () => board.fit()],
    ["/", () => toolbar.search.input.focus()],
    ["b", () => app.back()],
    ["f", () => side.fold(!side.isFolded)],
    ["p", onNode((name) => app.togglePin(name))],
    ["x", onNode((name) => app.toggleChosen(name))],
    ["g", () => toolbar.groupName.focus()],
  ]);
  addEventListener("keydown", (event) => {
    if (document.body.classList.contains("on-task")) return;
    if (event.key === "Enter" && event.target === board.area) {
      event.preventDefault();
      side.focus();
      return;
    }
    if (event.key === "Escape") {
      app.say("");
      board.area.focus();
      app.update({ chosen: new Set() });
      return;
    }
    const action = actions.get(event.key.length > 1 ? event.key : event.key.toLowerCase());
    const isTaken =
      event.target.closest("input, textarea, select") ||
      (event.key in ARROWS && event.target.closest("aside"));
    if (!action || isTaken || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });
}
