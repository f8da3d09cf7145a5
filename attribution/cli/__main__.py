"""`python -m attribution.cli`, which is how torchrun's `-m` starts the command."""

from attribution.cli import main

main(prog_name="qktrace")
