"""Text files as people save them: any byte order mark, any line ending."""

import codecs
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


def read_lines(path: Path, lenient: bool = False) -> Iterator[str]:
    """The file's lines, each ending in a plain newline if it ended at all.

    With `lenient`, a line with a NUL or with undecodable bytes is the caller's to refuse.
    """
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a text file")
    encoding = _encoding(path)
    # Undecodable bytes come through as surrogates, so that the message can name their line.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):
                if not lenient and b"\0" in line.encode():
                    raise ValueError(f"{path} has a NUL byte on line {number}: give a plain text file")
                # Files joined with `cat` carry their marks along.
                yield line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")
        except UnicodeEncodeError:
            raise ValueError(f"{path} is not {encoding.upper()} on line {number}: save it as UTF-8") from None
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not valid {encoding.upper()}: save it as UTF-8") from None


def hidden_characters(text: str) -> str:
    """In words, what the text has that an editor does not show and a tokenizer does."""
    hidden = {
        "white space at the end of a line or of the prompt": re.search(r"[ \t]\n|\s\Z", text),
        "a no-break space": "\N{NO-BREAK SPACE}" in text,
        "an accent stored apart from its letter": not unicodedata.is_normalized("NFC", text),
    }
    return " and ".join(what for what, present in hidden.items() if present)


def read_prompt(path: Path) -> str:
    """A prompt file's text, less the one final newline that editors add.

    Any other character may be the point of the prompt, so one that an editor hides is kept, with a warning.
    """
    text = "".join(read_lines(path)).removesuffix("\n")
    if found := hidden_characters(text):
        warnings.warn(f"{path} has {found}, which changes its tokens: it is traced as it is", stacklevel=2)
    return text
