// What a live server opens on when it has a model and no graph.

import { button, h, hint, section } from "./dom.js";
import { PromptForm } from "./prompt_form.js";
import { Server } from "./server.js";

export function openStartPage(source) {
  const server = new Server(source.server, null);
  const form = new PromptForm(server);
  const earlier = server.files.map((file, i) =>
    h(
      "li",
      {},
      button(file, () => server.open(i), { class: "link" }),
    ),
  );
  document.body.append(
    h(
      "div",
      { class: "start" },
      h("h1", {}, "qktrace"),
      h("h2", {}, `What does ${server.model || "the model"} do with a prompt?`),
      hint(
        "The graph shows what leads to the next token, which heads carry that, and why they look where they do.",
      ),
      form.element,
      earlier.length > 0 && section("Earlier graphs, the latest first", h("ul", {}, earlier.reverse())),
    ),
  );
  form.focus();
}
