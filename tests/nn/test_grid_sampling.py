"""`grid_sample` and `affine_grid`."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, reference, same
from tests.support.op_table.networks import sampled
from treadle import nn

PADDINGS = {"zeros": "grid-constant", "border": "nearest", "reflection": "mirror"}
MODES = ["bilinear", "nearest", "bicubic"]
IMAGE = normal(2, 3, 5, 4)


@pytest.mark.any_device
@pytest.mark.parametrize("padding", PADDINGS)
def test_volumes_beside_scipy(padding):
    x, grid = normal(2, 2, 3, 5, 4), 2 * normal(2, 2, 3, 4, 3)
    actual = td.jit(lambda x, grid: nn.grid_sample(x, grid, "bilinear", padding, True), dynamic=True)(x, grid)
    close(actual, sampled(x.astype(float), grid.astype(float), PADDINGS[padding]))


@pytest.mark.parametrize("sampling", MODES)
@pytest.mark.parametrize("align_corners", [False, True])
def test_a_quarter_turn(sampling, align_corners):
    grid = nn.affine_grid(np.tile(np.float32([[0, -1, 0], [1, 0, 0]]), (2, 1, 1)), (2, 3, 4, 5), align_corners)
    close(nn.grid_sample(IMAGE, grid, sampling, "reflection", align_corners), np.rot90(IMAGE, 1, (2, 3)))


@pytest.mark.parametrize("sampling", MODES)
def test_points_that_are_far_away_or_nan(sampling):
    grid = np.float32([[[[np.inf, 1e30], [-1e30, -np.inf], [np.nan, 0]]]])
    x = np.float32([[[[1, 2], [3, 4]]]])
    same(nn.grid_sample(x, grid, sampling).ravel(), np.float32([0, 0, np.nan]))
    same(nn.grid_sample(x, grid, sampling, "border").ravel(), np.float32([4, 1, np.nan]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.grid_sample(IMAGE, td.zeros((2, 3, 3, 3))), "needs an input"),
        (lambda: nn.grid_sample(IMAGE, td.zeros((1, 3, 3, 2))), "needs an input"),
        (lambda: nn.grid_sample(IMAGE[:, :, :0], td.zeros((2, 3, 3, 2))), "with pixels"),
        (lambda: nn.grid_sample(IMAGE, td.zeros((2, 3, 3, 2)), "linear"), "needs mode"),
        (lambda: nn.grid_sample(IMAGE, td.zeros((2, 3, 3, 2)), padding_mode="wrap"), "needs padding_mode"),
        (lambda: nn.affine_grid(td.zeros((2, 3, 3)), IMAGE.shape), "needs maps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=rf"{message}.*test_grid_sampling.py"):
        call()


@pytest.mark.peer
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize(
    ("sampling", "space"), [*((m, s) for m in MODES for s in [(5, 4), (1, 2)]), *((m, (3, 5, 2)) for m in MODES[:2])]
)
def test_grid_sample_beside_pytorch(sampling, space, padding, align_corners):
    import torch

    x, grid = normal(2, 3, *space, dtype=float), 2 * normal(2, *(4,) * len(space), len(space), dtype=float)
    grid[0] = np.round(2 * grid[0]) / 2  # on borders, centres and ties
    theirs = [torch.tensor(a, requires_grad=True) for a in (x, grid)]
    expected = torch.nn.functional.grid_sample(*theirs, sampling, padding, align_corners)
    expected.sin().sum().backward()
    with reference():
        actual, pullback = td.vjp(lambda x, grid: nn.grid_sample(x, grid, sampling, padding, align_corners), x, grid)
        for ours, wanted in zip((actual, *pullback(td.cos(actual))), (expected.detach(), *(a.grad for a in theirs))):
            np.testing.assert_allclose(ours, wanted, atol=1e-12)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:Since version")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("space", [(3, 4), (1, 2), (2, 3, 4)])
def test_affine_grid_beside_pytorch(space, align_corners):
    import torch

    theta, size = normal(2, len(space), len(space) + 1), (2, 1, *space)
    expected = torch.nn.functional.affine_grid(torch.tensor(theta), size, align_corners)
    close(nn.affine_grid(theta, size, align_corners), expected, 1e-6)
