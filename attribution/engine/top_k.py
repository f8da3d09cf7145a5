"""Keeping the largest entries of tensors that are too many to hold together."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


class Largest:
    """The `count` nonzero entries of largest size among those that it has been shown."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._least: Tensor | float = torch.finfo(torch.float32).tiny  # no smaller entry can be among them
        self._places: list[Int[Tensor, "n axis"]] = []
        self._values: list[Float[Tensor, "n column"]] = []

    def add(self, layer: int, origin: tuple[int, ...], values: Tensor, *beside: Tensor) -> None:
        """Looks at a piece of a layer's tensor, whose first entry is at `origin` of the whole."""
        if not (self._count and values.numel()):
            return
        # Few rows have anything that is large enough, and finding those copies nothing.
        peaks = torch.maximum(-values.amin(-1), values.amax(-1))
        sample = peaks if self._values or peaks.numel() > self._count else values.abs()
        if sample.numel() > self._count:
            self._least = sample.flatten().topk(self._count, sorted=False).values.min().clamp(min=self._least)
        rows = (peaks >= self._least).nonzero(as_tuple=True)
        row, column = (values[rows].abs() >= self._least).nonzero(as_tuple=True)
        cell = (*(index[row] for index in rows), column)
        place = [index + start for index, start in zip(cell, origin, strict=True)]
        self._places.append(torch.stack([torch.full_like(column, layer), *place], dim=1))
        self._values.append(torch.stack([tensor[cell] for tensor in (values, *beside)], dim=1))
        if sum(map(len, self._values)) > 2 * self._count:
            values = torch.cat(self._values)
            sizes, top = values[:, 0].abs().topk(self._count, sorted=False)
            self._places = [torch.cat(self._places)[top]]
            self._values = [values[top]]
            self._least = sizes.min()

    def result(
        self, n_axes: int, n_columns: int, like: Tensor
    ) -> tuple[Int[Tensor, "n axis"], Float[Tensor, "n column"]]:
        """Each entry's layer and place, and its value with those beside it, largest first."""
        places = torch.cat([like.new_empty(0, 1 + n_axes, dtype=torch.long), *self._places])
        values = torch.cat([like.new_empty(0, n_columns), *self._values])
        top = values[:, 0].abs().argsort(descending=True, stable=True)[: self._count]
        return places[top], values[top]
