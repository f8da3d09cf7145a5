"""How a group lists its commands in its help."""

import click

_WHOLE = 1000  # characters, so that no first sentence is cut


class Listing(click.Group):
    """In the order of the work, not of the alphabet, and each with its whole first sentence."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, command.get_short_help_str(_WHOLE)) for name, command in self.commands.items()]
            )
