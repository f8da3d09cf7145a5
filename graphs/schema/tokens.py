"""Showing tokens. They are bytes, and may be half a character, a control code or markup."""

import codecs
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

Spelling = Callable[[int], bytes]  # of a token, by its id

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", '"': '"'}
# A letter of Hebrew, Arabic or a neighbouring script, up to the quote or the mark that ends its token.
_AFTER_RIGHT_TO_LEFT = re.compile(r'[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc][^"⟨\u0590-\u08ff]*(?=["⟨])')
_UNFINISHED = re.compile(rb"([\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")
_LONG_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")


class Token(NamedTuple):
    id: int
    text: str
    position: int = -1  # in the prompt, if it is from there


def token_text(token: bytes) -> str:
    r"""The token as text. Bytes that are no whole character read `\xe2`."""
    return token.decode("utf-8", errors="backslashreplace")


class Shape(NamedTuple):
    """What another token must share with one to stand in its place."""

    has_space: bool
    sort: str  # lower, capital or upper for letters; or else digits, blank, signs or bytes
    detail: str = ""  # the script of letters, or how many digits or bytes there are


def shape_of(token: bytes) -> Shape:
    has_space = token[:1] == b" "
    text = token_text(token).strip()
    if is_split(token):  # whether it starts or continues a character is in the first byte's leading bits
        return Shape(has_space, "bytes", f"{len(token)} {token[has_space] >> 6}")
    if text.isdigit():
        return Shape(has_space, "digits", str(len(text)))
    if not text[:1].isalpha():
        return Shape(has_space, "signs" if text else "blank")
    sort = "upper" if text.isupper() else "capital" if text[0].isupper() else "lower"
    return Shape(has_space, sort, unicodedata.name(text[0], "").partition(" ")[0])


def is_split(token: bytes) -> bool:
    """Whether it has only a part of some character."""
    return token_text(token).encode() != token


def split_characters(tokens: Sequence[bytes]) -> list[tuple[range, range]]:
    """For each character that is spread over several tokens: its bytes in the whole text, and its tokens."""
    ends = list(accumulate(map(len, tokens)))
    spans = (range(*match.span()) for match in _LONG_CHARACTER.finditer(b"".join(tokens)))
    found = ((span, range(bisect_right(ends, span[0]), bisect_right(ends, span[-1]) + 1)) for span in spans)
    return [(span, owners) for span, owners in found if len(owners) > 1]


def texts_in_context(tokens: Sequence[bytes]) -> list[str]:
    """Consecutive tokens as text. A part of a character shows as that character, as in `你⟨1/2⟩`."""
    whole = b"".join(tokens)
    cuts = [0, *accumulate(map(len, tokens))]
    starts = cuts[:-1]
    stops = cuts[1:]
    before = [""] * len(tokens)
    after = [""] * len(tokens)
    for span, owners in split_characters(tokens):
        character = token_text(whole[span.start : span.stop])
        for part, owner in enumerate(owners, 1):
            marked = f"{character}⟨{part}/{len(owners)}⟩"
            if part == 1:
                stops[owner] = span.start
                after[owner] = marked
            else:
                starts[owner] = span.stop
                before[owner] = marked
    return [before[i] + token_text(whole[starts[i] : stops[i]]) + after[i] for i in range(len(tokens))]


def readable(token: bytes, before: Sequence[bytes] = ()) -> str:
    r"""A token after those, for a page. The start of a character names its script, as in `\xd7⟨Hebrew⟩`."""
    text = printable(texts_in_context([*before, token])[-1])
    if start := _UNFINISHED.search(token):
        missing = (2 if start[0][0] < 0xE0 else 3 if start[0][0] < 0xF0 else 4) - len(start[0])
        character = (start[0] + b"\xa0" * missing).decode(errors="ignore")
        if script := character and unicodedata.name(character, "").partition(" ")[0]:
            return f"{text}⟨{script if script == 'CJK' else script.title()}⟩"
    return text


def as_typed(tokens: Sequence[bytes]) -> list[str]:
    """Pieces that join up to the text, one for each token. A character goes to the token that completes it.

    Line breaks and spaces are kept. What would be hidden, or would reorder the text, is spelled out.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = (decoder.decode(token, final=i == len(tokens) - 1) for i, token in enumerate(tokens))
    return ["".join(c if c.isspace() else printable(c) for c in piece) for piece in pieces]


def printable(text: str) -> str:
    """The text with every character that a terminal would act on, or hide, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def left_to_right(text: str) -> str:
    """For a page or a figure: a quoted right-to-left token does not reorder the numbers after it."""
    return _AFTER_RIGHT_TO_LEFT.sub("\\g<0>\u200e", text)


@lru_cache(2**14)
def quote(text: str) -> str:
    """A token or a prompt in quotes, so that its spaces show."""
    return '"' + printable(text).replace('"', '\\"') + '"'


def unquote(text: str) -> str:
    """Reads a token as `quote` shows it. Text that is not in quotes is taken as it is."""
    if len(text) < 3 or not text[0] == text[-1] == '"':
        return text
    return re.sub(r'\\([nrt"])', lambda escape: _ESCAPES[escape[1]], text[1:-1])
