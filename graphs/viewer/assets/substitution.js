// On a live page: other tokens in place of the prompt's, and what the heads and the prediction then do.

import { button, h, hint, section, table } from "./dom.js";
import { explained } from "./server.js";
import { chance, quote } from "./words.js";

export class Substitution {
  constructor({ tokens, explanation }, server) {
    Object.assign(this, { tokens, why: explanation.why, server, changes: {}, position: null });
    this.buttons = tokens.map((token, position) =>
      button(token, () => this.ask(position, this.changes), { title: `Position ${position}` }),
    );
    this.choices = h("div", { class: "choices" });
    this.status = h("p", { class: "warning", role: "alert", hidden: true });
    this.result = h("div", { "aria-live": "polite" }, hint("Click a token to change it."));
    const prompt = h("p", { class: "choices" }, this.buttons.slice(0, this.why.position + 1));
    this.element = section("Try another token", prompt, this.choices, this.status, this.result);
  }

  /** An answer that comes after a later request's is dropped. */
  async ask(position, changes) {
    const turn = Symbol();
    this.turn = turn;
    const found = await this.server.ask("variants", { position, changes }).catch((error) => ({ error }));
    if (this.turn !== turn) return;
    this.status.hidden = !found.error;
    if (found.error) this.status.textContent = explained(found.error);
    else Object.assign(this, { position, changes }).show(found);
  }

  show({ changed, substitutes, attention, probability, likeliest }) {
    const { why, position, changes } = this;
    for (const [i, token] of this.buttons.entries()) {
      token.textContent = changed[i] ?? this.tokens[i];
      token.classList.toggle("changed", i in changed);
      token.setAttribute("aria-pressed", i === position);
    }
    const put = (token) => this.ask(position, { ...changes, [position]: token });
    const onkeydown = ({ key, target }) => key === "Enter" && put(target.value.toWellFormed());
    const { [position]: undone, ...others } = changes;
    const field = h("input", {
      size: 14,
      "aria-label": "Substitute",
      placeholder: "Type, then Enter",
      onkeydown,
    });
    const offered = substitutes.map(({ token, token_id: id }) => button(quote(token), () => put(id)));
    const undo = button("undo", () => this.ask(position, others), { class: "link" });
    this.choices.replaceChildren(...offered, field, ...(undone === undefined ? [] : [undo]));
    const rows = why.heads.map((head, i) => [
      `${head.head} from ${head.query} to ${head.key}`,
      head.attention.toFixed(2),
      attention[i].toFixed(2),
    ]);
    const prediction = [quote(why.prediction.token), chance(why.prediction.probability), chance(probability)];
    this.result.replaceChildren(
      table(["probability and attention", ">before", ">now"], [prediction, ...rows], { class: "variant" }),
      hint(`The likeliest is now ${quote(likeliest.token)} (${chance(likeliest.probability)}).`),
    );
  }
}
