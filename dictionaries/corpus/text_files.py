"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with any line ending, plain or gzipped."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any


def suffix_of(path: Path) -> str:
    """That of the file's content, which for `a.CSV.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _opened(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a text file")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding.upper()}: save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}): fetch it again, or rename it") from None


def _lines(file: Any, start: bytes) -> Iterator[str]:
    """Undecodable bytes come through as surrogates, so that a message can name their line."""
    for line in io.TextIOWrapper(file, json.detect_encoding(start[:4]), "surrogateescape"):
        yield line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")  # files joined with `cat` carry their marks along


def check_line(path: Path, number: int, line: str) -> None:
    try:
        if b"\0" in line.encode():
            raise ValueError(f"{path} has a NUL byte on line {number}: give a plain text file")
    except UnicodeEncodeError:
        raise ValueError(f"{path} is not UTF-8 on line {number}: save it as UTF-8") from None


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines as they are read, each ending in a plain newline if it ended at all."""
    with _opened(path) as file:
        for number, line in enumerate(_lines(file, file.peek(4)), 1):
            check_line(path, number, line)
            yield line


def read_at_most(path: Path, megabytes: int, n_lines: int) -> list[str]:
    """The lines of a file that is within those limits. Bad bytes are left for the caller to refuse."""
    with _opened(path) as file:
        content = file.read(megabytes * 10**6 + 1)
        if len(content) > megabytes * 10**6:
            raise ValueError(f"{path} has more than {megabytes} MB of text, which is the limit: give less")
        lines = list(islice(_lines(io.BytesIO(content), content), n_lines + 1))
    if len(lines) > n_lines:
        raise ValueError(f"{path} has more than {n_lines:,} lines, which is the limit: give fewer")
    return lines
