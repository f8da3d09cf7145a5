"""A low-rank matrix as its two factors. It is never multiplied out, except a few rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Complex, Float
from torch import Tensor

from attribution.models.torch_settings import own_settings
from dictionaries.progress import progress
from graphs.schema.ranking import check_top

_CELLS = 2**24  # of the product at a time
_QR_ROWS = 2**15


@dataclass(frozen=True, eq=False, repr=False)
class FactoredMatrix:
    """`left @ right`. Vectors are rows, so what acts first stands on the left."""

    left: Float[Tensor, "rows rank"]
    right: Float[Tensor, "rank columns"]

    def __post_init__(self) -> None:
        if not (self.left.ndim == self.right.ndim == 2 and self.left.shape[1] == len(self.right)):
            shapes = tuple(self.left.shape), tuple(self.right.shape)
            raise ValueError(
                f"factors of shapes {shapes[0]} and {shapes[1]} do not multiply: give two that do"
            )

    def __repr__(self) -> str:
        return f"<FactoredMatrix of {self.shape[0]} x {self.shape[1]}, of rank at most {len(self.right)}>"

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]

    @property
    def T(self) -> "FactoredMatrix":
        return FactoredMatrix(self.right.T, self.left.T)

    @own_settings()
    def __matmul__(self, other: "FactoredMatrix") -> "FactoredMatrix":
        middle = self.right @ other.left
        if len(self.right) <= len(other.right):
            return FactoredMatrix(self.left, middle @ other.right)
        return FactoredMatrix(self.left @ middle, other.right)

    @own_settings()
    def row(self, i: int) -> Float[Tensor, "columns"]:
        return self.left[i] @ self.right

    @own_settings()
    def eigenvalues(self) -> Complex[Tensor, "n"]:
        """The nonzero eigenvalues, largest in size first. `AB` has the eigenvalues of `BA`."""
        if self.shape[0] != self.shape[1]:
            raise ValueError(
                f"a matrix of {self.shape[0]} x {self.shape[1]} is not square, and has no eigenvalues"
            )
        smaller = self.right @ self.left if len(self.right) <= len(self.left) else self.left @ self.right
        values = torch.linalg.eigvals(smaller.cpu().double())
        return values[values.abs().argsort(descending=True, stable=True)]

    def positivity(self) -> float:
        """`sum(eigenvalues) / sum(|eigenvalues|)`: 1 if all are positive, and about 0 for a random matrix."""
        values = self.eigenvalues()
        return float(values.real.sum() / (values.abs().sum() or 1))

    @own_settings()
    def singular_values(self) -> Float[Tensor, "n"]:
        """The singular values, largest first. The cyclic shortcut of `eigenvalues` does not hold here."""
        return torch.linalg.svdvals(triangle(self.left) @ triangle(self.right.T).T)

    def norm(self) -> float:
        """The Frobenius norm."""
        return float(self.singular_values().norm())

    @own_settings()
    def top_entries(self, top: int = 10) -> list[tuple[int, int, float]]:
        """The row, the column and the value of the highest entries."""
        check_top(top)
        found: list[tuple[int, int, float]] = []
        for first, rows in self._pieces():
            best = rows.amax(1).topk(min(top, len(rows))).indices  # no other row can have one of them
            values, cells = rows[best].flatten().topk(min(top, len(best) * self.shape[1]))
            places = first + best[cells // self.shape[1]], cells % self.shape[1]
            found += zip(*(column.tolist() for column in (*places, values)), strict=True)
            found = sorted(found, key=lambda entry: -entry[2])[:top]
        return found

    @own_settings()
    def row_maxima(self) -> Float[Tensor, "rows"]:
        return torch.cat([rows.amax(1) for _, rows in self._pieces()])

    def _pieces(self) -> Iterator[tuple[int, Float[Tensor, "some_rows columns"]]]:
        step = max(1, _CELLS // max(1, self.shape[1]))
        with progress("Searching", self.shape[0], unit="rows", shown=step < self.shape[0]) as bar:
            for first in range(0, self.shape[0], step):
                yield first, (rows := self.left[first : first + step] @ self.right)
                bar.update(len(rows))


def triangle(factor: Float[Tensor, "... n rank"]) -> Float[Tensor, "... rank rank"]:
    """`R` of `factor = QR`. A product has the same singular values with it in the factor's place."""
    pieces = [torch.linalg.qr(piece.cpu().double(), mode="r").R for piece in factor.split(_QR_ROWS, dim=-2)]
    return pieces[0] if len(pieces) == 1 else torch.linalg.qr(torch.cat(pieces, dim=-2), mode="r").R
