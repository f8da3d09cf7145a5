// Opens on the answer of `why` or on a task if the page has one, or on its graph, or on the box for a prompt.

import { openAnswerPage, openWaitingPage } from "./answer_page.js";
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
    document.body.classList.remove("on-front");
    if (app !== null) return app;
    app = new App(source, await Graph.of(source));
    listenToKeys(app);
    await app.start();
    if (app.knows(asked.get("node"))) app.showExpanded(asked.get("node"), asked.getAll("added"));
    return app;
  }

  if (source.nodes) {
    learnKinds(source.kinds);
    document.body.classList.add("on-front");
    if (source.task) new TaskPage(source, openGraph).start();
    else if (source.answer) openAnswerPage(source, openGraph);
    else if (source.server?.live && asked.has("ask")) openWaitingPage(source, openGraph);
    if (!document.querySelector(".front") || asked.get("node")) await openGraph();
  } else {
    openStartPage(source);
  }
  document.body.dataset.ready = "";
}
