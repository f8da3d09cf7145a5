"""The first screen: the answer of `why` as HTML, in the command's own words. It needs no script."""

import re
from html import escape
from importlib.resources import files

from graphs.plots.why import draw_why
from graphs.schema.tokens import left_to_right, printable
from graphs.schema.why import Findings, WhyHead
from graphs.wording import why as words

_QUOTED = re.compile(r'((?<![^ (])"(?:\\.|[^"\\]){1,14}")')


def _text(tag: str, text: str) -> str:
    """No line breaks inside a quoted token, where that would hide its space."""
    parts = map(escape, _QUOTED.split(left_to_right(printable(text))))
    inner = (f'<span class="quoted">{part}</span>' if i % 2 else part for i, part in enumerate(parts))
    return f"<{tag}>{''.join(inner)}</{tag}>"


def _lines(lines: list[tuple[str, str]]) -> str:
    return f"<dl>{''.join(_text('dt', title) + _text('dd', text) for title, text in lines)}</dl>"


def _card(why: Findings, head: WhyHead) -> str:
    name, patched, looks, attention, does = words.row(why, head)
    facts = [f"patched {patched}" * bool(patched), looks, f"attention {attention}" * bool(attention), does]
    cells = "".join(_text("span", fact) for fact in facts if fact)
    return f"<li><p>{_text('b', name)}{cells}</p>{_lines(list(words.details(why, head)))}</li>"


def answer(why: Findings) -> str:
    """Its list has an item for each head, in their order."""
    first, *rest = words.opening(why)
    facts = [(title, text.strip()) for title, _, text in (line.partition(" ") for line in rest)]
    caption = "The first line names the marked tokens that matter most. Each arc is labelled with its heads."
    return (
        f'<div class="qktrace-answer tex2jax_ignore mathjax_ignore">{_text("h2", first)}'
        f"<div><figure>{draw_why(why)}{_text('figcaption', caption)}</figure>{_lines(facts)}</div>"
        f"<div><ol>{''.join(_card(why, head) for head in why.heads)}</ol>"
        f"{''.join(_text('small', line) for line in words.closing(why))}</div></div>"
    )


def for_notebook(why: Findings) -> str:
    style = (files("graphs.viewer") / "assets" / "answer.css").read_text(encoding="utf-8")
    return f"<style>{style}</style>{answer(why)}"
