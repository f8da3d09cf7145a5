// Opens the graph that the page holds, or the task whose example it is, or else the box for a prompt.

import { App, listenToKeys } from "./app.js";
import { learnKinds } from "./components.js";
import { Graph } from "./graph.js";
import { openStartPage } from "./prompt_form.js";
import { TaskPage } from "./task_page.js";

export async function main(source) {
  const asked = new URLSearchParams(location.search);
  let app = null;

  /** The graph is laid out when it is first in view. */
  async function openGraph() {
    document.body.classList.remove("on-task");
    if (app !== null) return;
    app = new App(source, await Graph.of(source));
    listenToKeys(app);
    await app.start();
    if (app.knows(asked.get("node"))) app.showExpanded(asked.get("node"), asked.getAll("added"));
  }

  if (source.nodes) {
    learnKinds(source.kinds);
    document.body.classList.toggle("on-task", Boolean(source.task));
    if (source.task) new TaskPage(source, openGraph).start();
    if (!source.task || asked.get("node")) await openGraph();
  } else {
    openStartPage(source);
  }
  document.body.dataset.ready = "";
}
