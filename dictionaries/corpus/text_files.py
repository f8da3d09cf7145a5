"""Text files as people save them: any byte order mark, any line ending."""

import codecs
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
