"""How a group lists its commands in its help."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import click

_WHOLE = 1000  # characters, so that no first sentence is cut


class Listing(click.Group):
    """In the order of the work, not of the alphabet, and each with its whole first sentence."""

    def __init__(
        self, *given: Any, sections: Mapping[str, Sequence[click.Command]] | None = None, **named: Any
    ) -> None:
        """`sections` are commands under their headings."""
        super().__init__(*given, **named)
        self._sections = sections
        for command in chain.from_iterable((sections or {}).values()):
            self.add_command(command)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in (self._sections or {"Commands": list(self.commands.values())}).items():
            with formatter.section(heading):
                formatter.write_dl(
                    [(f"{command.name:{width}}", command.get_short_help_str(_WHOLE)) for command in commands]
                )
