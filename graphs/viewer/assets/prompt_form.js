// The box that a prompt is typed in. It shows the tokens as one types, and asks why once.

import { button, checkbox, h, hint, section } from "./dom.js";
import { Job } from "./job.js";
import { explained, Server } from "./server.js";
import { count, quote, sentence } from "./words.js";

const DELAY = 150; // milliseconds without typing, after which the tokens are asked for
const MOST_TOKENS = 300; // that are shown, from the end

export class PromptForm {
  /** `given` has the texts that the fields start with. */
  constructor(server, given = {}) {
    Object.assign(this, { server, isChat: false, job: new Job(server) });
    const oninput = () => this.soon();
    const onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.element.requestSubmit();
    };
    const area = (name, title, more) =>
      h("textarea", { rows: 2, "aria-label": title, oninput, onkeydown, ...more }, given[name] ?? "");
    const input = (title, placeholder) =>
      h("input", { size: 16, "aria-label": title, placeholder, oninput, value: given[title.toLowerCase()] });
    this.fields = {
      prompt: area("prompt", "Prompt", {
        required: true,
        placeholder: "Enter asks why. Shift+Enter starts a new line.",
      }),
      counterfactual: area("counterfactual", "Twin", {
        rows: 1,
        placeholder: "The same prompt, without what the answer needs",
      }),
      target: input("Target", "the likeliest"),
      against: input("Against", "the mean logit"),
    };
    this.notes = Object.fromEntries(
      Object.keys(this.fields).map((name) => [name, h("div", { "data-note": name })]),
    );
    const chat = (isChat) => {
      this.isChat = isChat;
      this.soon();
    };
    const { fields, notes } = this;
    this.element = h(
      "form",
      { class: "asking", onsubmit: (event) => this.trace(event) },
      h("label", {}, h("b", {}, "Prompt"), fields.prompt),
      notes.prompt,
      h(
        "label",
        {},
        h("b", {}, "Twin"),
        " (optional): the graph then shows what differs",
        fields.counterfactual,
      ),
      notes.counterfactual,
      h(
        "div",
        { class: "controls" },
        h("label", {}, h("b", {}, "Target"), " ", fields.target),
        h("label", {}, "against ", fields.against),
        checkbox("as a chat message", false, chat),
        h("button", { class: "primary" }, "Ask why"),
        this.job.elements,
      ),
      notes.target,
      notes.against,
    );
  }

  focus() {
    const { prompt } = this.fields;
    prompt.focus();
    prompt.setSelectionRange(prompt.value.length, prompt.value.length);
    this.soon();
  }

  asked() {
    const texts = Object.entries(this.fields).map(([name, field]) => [
      name,
      field.value.toWellFormed() || null,
    ]);
    return {
      ...Object.fromEntries(texts),
      prompt: this.fields.prompt.value.toWellFormed(),
      chat: this.isChat,
    };
  }

  soon() {
    clearTimeout(this.timer);
    if (!this.job.isBusy) this.job.say("");
    this.timer = setTimeout(
      () => this.showTokens().catch((error) => this.job.say(explained(error), true)),
      DELAY,
    );
  }

  async showTokens() {
    const asked = this.asked();
    const found = await this.server.request("/api/tokens", asked);
    if (JSON.stringify(asked) !== JSON.stringify(this.asked())) return;
    const lengths = [found.prompt.length, found.counterfactual.length];
    const isUneven = lengths[1] > 0 && lengths[0] !== lengths[1];
    const doubts = {
      prompt:
        /[ \t]$/.test(asked.prompt) &&
        "The prompt ends in a space. Most tokens start with one, so this may mislead the model.",
      counterfactual: isUneven && "The twin needs as many tokens as the prompt.",
    };
    for (const [name, note] of Object.entries(this.notes)) {
      const problem = found.problems[name] ? sentence(found.problems[name]) : doubts[name];
      const parts = [
        found[name]?.length > 0 &&
          tokenList(found[name], found.ids[name], (!isUneven && found.ids.prompt) || found.ids[name]),
        problem && h("p", { class: "warning" }, problem),
        found.spaced[name] && this.offer(name, found.spaced[name]),
      ];
      note.replaceChildren(...parts.filter(Boolean));
    }
  }

  offer(name, spaced) {
    const take = () => {
      this.fields[name].value = spaced;
      this.soon();
    };
    return hint(
      "After a word, the next token usually starts with a space. ",
      button(`Use ${quote(spaced)}`, take, { class: "link" }),
    );
  }

  async trace(event) {
    event.preventDefault();
    const traced = await this.job.run("/api/graphs", this.asked());
    if (traced) this.server.open(traced.graph);
  }
}

/** Those whose `ids` differ from the `others` are marked. */
function tokenList(tokens, ids, others) {
  const chips = tokens.map((token, i) =>
    h(ids[i] === others[i] ? "span" : "mark", { title: `Position ${i}` }, token),
  );
  return h(
    "p",
    { class: "token-list" },
    h("small", {}, count(tokens.length, "token")),
    chips.slice(-MOST_TOKENS),
  );
}

/** What a live server opens on when it has a model and no graph. */
export function openStartPage(source) {
  const server = new Server(source.server, null);
  const form = new PromptForm(server);
  const earlier = server.titles.map((file, i) =>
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
        "qktrace finds the heads behind the next token, says why they look where they do, and tests that.",
      ),
      form.element,
      earlier.length > 0 && section("Earlier graphs, the latest first", h("ul", {}, earlier.reverse())),
    ),
  );
  form.focus();
}
