"""Showing tokens. They are bytes, and may be half a character, a control code or markup."""


def token_text(token: bytes) -> str:
    r"""The token as text. Bytes that are no whole character read `\xe2`."""
    return token.decode("utf-8", errors="backslashreplace")


def printable(text: str) -> str:
    """The text with every character that a terminal would act on, or hide, spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quote(text: str) -> str:
    """A token or a prompt in quotes, so that its spaces show."""
    return '"' + printable(text).replace('"', '\\"') + '"'
