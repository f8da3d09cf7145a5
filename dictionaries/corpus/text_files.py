"""Text files as people save them: UTF-8, UTF-16 or UTF-32, with any line ending, plain or gzipped."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"


def suffix_of(path: Path) -> str:
    """That of the file's content, which for `a.CSV.gz` is `.csv`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """Undecodable bytes come through as surrogates, so that a message can name their line."""
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise FileNotFoundError(f"{path} {problem}: give a text file")
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not valid {error.encoding.upper()}: save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}): fetch it again, or rename it") from None


def check_line(path: Path, number: int, line: str) -> None:
    try:
        if b"\0" in line.encode():
            raise ValueError(f"{path} has a NUL byte on line {number}: give a plain text file")
    except UnicodeEncodeError:
        raise ValueError(f"{path} is not UTF-8 on line {number}: save it as UTF-8") from None


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines as they are read, each ending in a plain newline if it ended at all."""
    with opened(path) as file:
        for number, line in enumerate(file, 1):
            check_line(path, number, line)
            yield line.lstrip(MARK)  # files joined with `cat` carry their marks along


def read_at_most(path: Path, characters: int, lines: int) -> list[str]:
    """The lines of a file that is within those limits. Bad bytes are left for the caller to refuse."""
    with opened(path) as file:
        text = file.read(characters + 1)
    for found, most, what in ((len(text), characters, "characters"), (text.count("\n"), lines, "lines")):
        if found > most:
            raise ValueError(f"{path} has more than {most:,} {what}, which is the limit: shorten or split it")
    return [line.lstrip(MARK) for line in re.findall(r".+\n?|\n", text)]
