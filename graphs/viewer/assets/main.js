// Opens on the answer of `why` or on a task if the page has one, or on its graph, or on the box for a prompt.

import { openAnswerPage, openWaitingPage } from "./answer_page.js";
import { App, listenToKeys } from "./app.js";
import { learnKinds } from "./components.js";
import { h } from "./dom.js";
import { storeOf } from "./edit_stores.js";
import { Graph } from "./graph.js";
import { openStartPage } from "./prompt_form.js";
import { TaskPage } from "./task_page.js";

export async function main(source) {
  if (source.nodes) await openFile(source);
  else openStartPage(source);
  document.body.dataset.ready = "";
}

async function openFile(source) {
  const asked = new URLSearchParams(location.search);
  const problem = h("p", { class: "warning unsaved", role: "alert", hidden: true });
  let [app, status] = [null, null];
  const store = storeOf(source, (message, isProblem) => {
    status = [message, isProblem];
    Object.assign(problem, { textContent: message, hidden: !isProblem });
    app?.toolbar.report(...status);
  });

  /** The graph is laid out when it is first in view. */
  async function openGraph() {
    if (document.querySelector(".front") && window === top) history.pushState("graph", "");
    document.body.classList.remove("on-front");
    if (app !== null) return app;
    app = new App(source, await Graph.of(source), store);
    listenToKeys(app);
    if (status) app.toolbar.report(...status);
    await app.start();
    if (app.knows(asked.get("node"))) app.showExpanded(asked.get("node"), asked.getAll("added"));
    return app;
  }

  learnKinds(source.kinds);
  document.body.classList.add("on-front");
  if (source.task) new TaskPage(source, openGraph).start();
  else if (source.answer) openAnswerPage(source, openGraph);
  else if (source.server?.live && asked.has("ask")) openWaitingPage(source, openGraph);
  document.querySelector(".front .top")?.after(problem);
  addEventListener("popstate", ({ state }) => document.body.classList.toggle("on-front", !(state && app)));
  store.start();
  if (!document.querySelector(".front") || asked.get("node")) await openGraph();
}
