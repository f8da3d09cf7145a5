"""What a sublayer tells the memory budget."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """Counts of floating-point numbers, for one prompt."""

    kept: int  # in the record of its forward pass
    working: int  # alive at once while it runs forward
    backward: int  # alive at once in its backward pass
    per_target: int  # for each target whose reading goes back through it
