"""Every factored quantity against its dense form, on seeded random matrices."""

import pytest
import torch

from attribution import FactoredMatrix
from attribution.analysis.circuits import factored


def drawn(seed, square=False):
    generator = torch.Generator().manual_seed(seed)
    rows, rank, columns = torch.randint(1, 12, (3,), generator=generator).tolist()
    shapes = (rows, rank), (rank, rows if square else columns)
    left, right = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return FactoredMatrix(left, right), left @ right


@pytest.mark.parametrize("seed", range(25))
def test_singular_values_norms_entries_and_products(seed, monkeypatch):
    monkeypatch.setattr(factored, "_CELLS", 20)
    monkeypatch.setattr(factored, "_QR_ROWS", 5)
    matrix, dense = drawn(seed)
    values = matrix.singular_values()
    torch.testing.assert_close(values, torch.linalg.svdvals(dense)[: len(values)])
    assert matrix.norm() == pytest.approx(float(dense.norm()))
    torch.testing.assert_close(matrix.row_maxima(), dense.amax(1))
    cells = dense.flatten().argsort(descending=True)[:7].tolist()
    assert [entry[:2] for entry in matrix.top_entries(7)] == [divmod(cell, dense.shape[1]) for cell in cells]
    assert [entry[2] for entry in matrix.top_entries(7)] == pytest.approx(dense.flatten()[cells].tolist())
    wider = FactoredMatrix(dense.T, torch.eye(len(dense), dtype=torch.float64))
    for product in (matrix @ matrix.T, matrix @ wider):
        torch.testing.assert_close(product.left @ product.right, dense @ dense.T)


@pytest.mark.parametrize("seed", range(25))
def test_eigenvalues(seed):
    matrix, dense = drawn(seed, square=True)
    ours, theirs = matrix.eigenvalues(), torch.linalg.eigvals(dense)
    assert len(ours) == int(torch.linalg.matrix_rank(dense))
    assert (ours[:, None] - theirs).abs().amin(1).max() < 1e-8
    assert matrix.positivity() == pytest.approx(float(dense.trace() / theirs.abs().sum()))


def test_the_cyclic_shortcut_would_give_another_norm():
    matrix = FactoredMatrix(torch.tensor([[3.0], [0.0]]), torch.tensor([[0.0, 2.0]]))
    assert (matrix.norm(), float((matrix.right @ matrix.left).norm())) == (6, 0)
