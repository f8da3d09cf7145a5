// Opens the graph that the page holds, or the task whose example it is.

import { App } from "./app.js";
import { Graph } from "./graph.js";
import { listenToKeys } from "./keys.js";
import { TaskPage } from "./task_page.js";

const source = JSON.parse(document.getElementById("document").textContent);
const named = new URLSearchParams(location.search).get("node");
let app = null;

/** The graph is laid out when it is first in view. */
async function openGraph() {
  document.body.classList.remove("on-task");
  if (app !== null) return;
  app = new App(source, await Graph.of(source));
  listenToKeys(app);
  await app.start();
  if (app.knows(named)) app.openNode(named);
}

if (source.task) document.body.append(new TaskPage(source, openGraph).element);
if (source.task && named === null) document.body.classList.add("on-task");
else await openGraph();
document.body.dataset.ready = "";
