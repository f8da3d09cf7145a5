"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with any line ending, plain or gzipped."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

# Nothing in a short file tells Windows-1252 from its many relatives, and a wrong letter changes the tokens.
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def suffix_of(path: Path) -> str:
    """That of the file's content, which for `a.CSV.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_lines(
    path: Path, megabytes: int = sys.maxsize // 10**7, n_lines: int = sys.maxsize
) -> Iterator[str]:
    """The file's lines as they are read, each ending in a plain newline if it ended at all."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a text file")
    if suffix_of(path) in _SPREADSHEETS:
        raise ValueError(f'{path} is a spreadsheet\'s workbook, and not text: save it as "CSV UTF-8"')
    room = megabytes * 10**6
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            found = chardet.detect(file.peek(4096), include_encodings=_UNICODE, no_match_encoding=None)
            # Bytes that are not text come through as surrogates, so that a message can name their line.
            text = io.TextIOWrapper(file, found["encoding"] or "utf-8", "surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(room + 1), ""), 1):
                if (room := room - len(line)) < 0 or number > n_lines:
                    limit = f"{megabytes} MB of text" if room < 0 else f"{n_lines:,} lines"
                    raise ValueError(f"{path} has more than {limit}, which is the limit: give less")
                _check(path, number, line)
                yield line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")  # files joined with `cat` have several
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding.upper()}: save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}): fetch it again, or rename it") from None


def _check(path: Path, number: int, line: str) -> None:
    if "\0" in line:
        raise ValueError(f"{path} has a NUL byte on line {number}: give a plain text file")
    if not line.isascii() and (found := re.search("[\udc80-\udcff]", line)):
        byte = found[0].encode(errors="surrogateescape")
        raise ValueError(
            f"{path} is not UTF-8 on line {number}. Its byte 0x{byte.hex()} is "
            f"{byte.decode('cp1252', 'replace')!r} in Windows-1252, and another character in other "
            'encodings: save the file as UTF-8, which Excel calls "CSV UTF-8"'
        )
