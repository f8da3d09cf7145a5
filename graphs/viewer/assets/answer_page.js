// The page that a tested graph opens on. graphs/viewer/answer.py writes the answer, and this adds the ways on.

import { button, download, h } from "./dom.js";
import { fileMenu, newPrompt } from "./header.js";
import { Job } from "./job.js";
import { Server } from "./server.js";
import { Substitution } from "./substitution.js";

/** For a graph that has no tests yet. It gives way to the answer, unless the user has gone on to the graph. */
export async function openWaitingPage(source, openGraph) {
  const server = new Server(source.server, source.identity);
  const job = new Job(server);
  const top = [h("h1", {}, "qktrace"), h("h2", {}, "The heads behind this graph are not tested yet")];
  const waiting = h("div", { class: "controls asking" }, job.elements);
  document.body.append(
    h(
      "div",
      { class: "front answer" },
      h("div", { class: "top" }, top, button("Open the graph", openGraph)),
      waiting,
    ),
  );
  if (!(await job.run(`/api/graphs/${server.graph}/tests`))) {
    waiting.append(button("Try again", () => location.reload()));
    return;
  }
  if (document.body.classList.contains("on-front")) server.open(server.graph);
  else (await openGraph()).say("The heads have been tested. Reload the page to read the answer.");
}

/** `openGraph` gives the graph's app, once that is in view. */
export function openAnswerPage(source, openGraph) {
  const server = new Server(source.server, source.identity);
  const { heads } = source.explanation.why;
  // This is the one place where the page takes markup. Python has escaped every text in it.
  const answer = new DOMParser().parseFromString(source.answer, "text/html").body.firstChild;

  for (const [i, title] of [...answer.querySelectorAll("li > p")].entries()) {
    const { head } = heads[i];
    const open = async () => {
      const app = await openGraph();
      app.openTerms(app.terms.reasonOf(heads[i]));
    };
    title.append(button("QK terms ›", open, { class: "link", "aria-label": `QK terms of head ${head}` }));
  }
  const picture = new XMLSerializer().serializeToString(answer.querySelector("svg"));
  const save = () => download("why.svg", "image/svg+xml", picture);
  answer.querySelector("figcaption").append(" ", button("Save the picture", save, { class: "link" }));
  if (server.live) answer.querySelector("figure").parentNode.append(new Substitution(source, server).element);

  const [ask, form] = newPrompt(server, source.typed, source.info);
  const title = h("h2", {}, source.info.provenance.model);
  const top = [h("h1", {}, "qktrace"), title, fileMenu(server), button("Open the graph", openGraph), ask];
  document.body.append(h("div", { class: "front answer" }, h("div", { class: "top" }, top), form, answer));
}
