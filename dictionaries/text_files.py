"""Text files as people save them: any byte order mark, any line ending."""

import codecs
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import torch
from jaxtyping import Int
from torch import Tensor

from dictionaries.language_model import LanguageModel

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PASSAGE_CHARACTERS = 2**16


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 without a mark: mostly Latin text has a zero in every other byte.
    for offset, encoding in enumerate(("utf-16-be", "utf-16-le")):
        if head[offset::2].count(0) > len(head) / 4 and head[1 - offset :: 2].count(0) < len(head) / 20:
            return encoding
    return "utf-8"


def _lines(path: Path) -> Iterator[str]:
    """The file's lines, each ending in a plain newline if it ended at all."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a text file")
    encoding = _encoding(path)
    # Undecodable bytes come through as surrogates, so that the message can name their line.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):
                line.encode()
                if "\0" in line:
                    raise ValueError(f"{path} has a NUL byte on line {number}: give a plain text file")
                # Files joined with `cat` carry their marks along.
                yield line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeEncodeError:
            raise ValueError(f"{path} is not {encoding.upper()} on line {number}: save it as UTF-8") from None
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not valid {encoding.upper()}: save it as UTF-8") from None


def read_prompt(path: Path) -> str:
    """A prompt file's text, less the one final newline that editors add.

    Any other character may be the point of the prompt, so one that an editor hides is kept, with a warning.
    """
    text = "".join(_lines(path)).removesuffix("\n")
    hidden = {
        "white space at the end of a line or of the prompt": re.search(r"[ \t]\n|\s\Z", text),
        "a no-break space": "\N{NO-BREAK SPACE}" in text,
        "an accent stored apart from its letter": not unicodedata.is_normalized("NFC", text),
    }
    if found := [what for what, present in hidden.items() if present]:
        warnings.warn(
            f"{path} has {' and '.join(found)}, which changes its tokens: it is traced as it is", stacklevel=2
        )
    return text


def _passages(path: Path) -> Iterator[str]:
    """A corpus file's text in pieces that are quick to tokenise, without blank lines or trailing space."""
    passage = ""
    for line in _lines(path):
        if line := line.rstrip():
            passage += unicodedata.normalize("NFC", line) + "\n"
        if len(passage) >= _PASSAGE_CHARACTERS:
            yield passage
            passage = ""
    if passage:
        yield passage


def _sequences(model: LanguageModel, path: Path, length: int) -> Iterator[list[int]]:
    pending: list[int] = []
    for passage in _passages(path):
        pending += model.encode(passage)
        whole = len(pending) - len(pending) % (length - 1)
        for start in range(0, whole, length - 1):
            yield [model.bos, *pending[start : start + length - 1]]
        del pending[:whole]


def read_sequences(
    model: LanguageModel, paths: Sequence[Path], length: int, limit: int
) -> Int[Tensor, "sequence length"]:
    """At most `limit` sequences behind BOS, taken in turn from each file, starting at its top."""
    ranked: list[tuple[int, int, list[int]]] = []
    for order, path in enumerate(paths):
        sequences = list(islice(_sequences(model, path, length), limit))
        if not sequences and len(paths) > 1:
            warnings.warn(f"{path} is not used: it has fewer than {length - 1} tokens", stacklevel=2)
        ranked = sorted(ranked + [(turn, order, tokens) for turn, tokens in enumerate(sequences)])[:limit]
    return torch.tensor([tokens for _, _, tokens in ranked], dtype=torch.long).view(-1, length)
