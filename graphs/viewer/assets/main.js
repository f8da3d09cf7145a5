// Opens the graph that the page holds.

import { App } from "./app.js";
import { Graph } from "./graph.js";
import { listenToKeys } from "./keys.js";

const source = JSON.parse(document.getElementById("document").textContent);
const app = new App(source, await Graph.of(source));
listenToKeys(app);
await app.start();
const named = new URLSearchParams(location.search).get("node");
if (app.knows(named)) app.openNode(named);
document.body.dataset.ready = "";
