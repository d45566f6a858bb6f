"""The CTC loss."""

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, same
from tests.support.op_table.networks import over_alignments
from treadle import nn

SCORES = normal(5, 6, 3)
#: The last three have no alignment.
TARGETS = [[1, 2, 2], [], [], [1, 1], [2], [1, 2, 1, 2, 1, 2]]
INPUT_LENGTHS, LENGTHS = np.array([5, 3, 0, 2, 0, 5]), np.array(list(map(len, TARGETS)))
PADDED = np.array([row + [-7] * (6 - len(row)) for row in TARGETS])
JOINED = np.array([label for row in TARGETS for label in row])
EXPECTED = np.array([over_alignments(SCORES[: INPUT_LENGTHS[n], n], row) for n, row in enumerate(TARGETS)])


@pytest.mark.any_device
@pytest.mark.parametrize("targets", [PADDED, JOINED], ids=["padded", "concatenated"])
def test_the_sum_over_every_alignment(targets, mode):
    close(mode(nn.CTCLoss(reduction="none"))(SCORES, targets, INPUT_LENGTHS, LENGTHS), EXPECTED)
    mean = mode(nn.CTCLoss(zero_infinity=True))(SCORES, targets, INPUT_LENGTHS, LENGTHS)
    close(mean, (EXPECTED[0] / 3 + EXPECTED[1]) / 6)


def test_with_no_batch_or_no_labels():
    close(nn.ctc_loss(SCORES[:, 0], [0, 1], 4, 2, 2, "none"), over_alignments(SCORES[:4, 0], [0, 1], 2))
    close(nn.ctc_loss(SCORES[:, :2], [], (5, 2), (0, 0), 1, "sum"), -SCORES[:, 0, 1].sum() - SCORES[:2, 1, 1].sum())


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_the_gradient_has_no_stray_nan(zero_infinity):
    scores = SCORES.copy()
    scores[3:, 1], scores[0, 0, 2], scores[1, 0, 0] = np.nan, -np.inf, -np.inf
    gradient = td.grad(nn.CTCLoss(0, "sum", zero_infinity))(scores, PADDED, INPUT_LENGTHS, LENGTHS).numpy()
    frames = np.zeros((5, 6))
    frames[:, 0] = frames[:3, 1] = -1  # each frame that counts emits one class
    close(gradient.sum(-1), frames)
    same(gradient[:, 2:], np.zeros((5, 4, 3), np.float32))


def test_one_trace_serves_every_size():
    jitted = td.jit(nn.CTCLoss(reduction="none"), dynamic=True)
    for steps, targets in [(4, [[1], [2, 1]]), (5, [[1, 1], [2], [2, 1, 2]]), (2, [[2]])]:
        scores, lengths = SCORES[:steps, : len(targets)], np.array(list(map(len, targets)))
        actual = jitted(scores, np.concatenate(targets), np.full(len(targets), steps), lengths)
        close(actual, [over_alignments(scores[:, n], row) for n, row in enumerate(targets)])
    assert jitted.cache_info().traces == 1


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_lengths": [6, 5]}, ValueError, "input_lengths from 0 to 5, but got 6"),
        ({"target_lengths": [-1, 2]}, ValueError, "target_lengths from 0 to 2, but got -1"),
        ({"target_lengths": [3, 2]}, ValueError, "target_lengths from 0 to 2, but got 3"),
        ({"targets": [1, 2, 1]}, ValueError, "add up"),
        ({"targets": [[1, 3], [1, 1]]}, IndexError, "label 3"),
        ({"targets": [[1, 0], [1, 1]]}, ValueError, "the blank, 0, as a label"),
        ({"targets": [[1, 2]]}, td.ShapeError, "needs targets"),
        ({"input_lengths": [5]}, td.ShapeError, "input_lengths of shape"),
        ({"input_lengths": [5.0, 5.0]}, td.DTypeError, "integer input_lengths"),
        ({"blank": 3}, ValueError, "blank=3"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"targets": [[1, 2], [1, 1]], "input_lengths": [5, 5], "target_lengths": [2, 2]} | changes
    with pytest.raises(error, match=rf"{message}.*test_ctc.py"):
        nn.ctc_loss(SCORES[:, :2], **arguments).item()


@pytest.mark.peer
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_beside_pytorch(reduction, dtype, tolerance):
    import torch

    logits, targets = normal(120, 4, 7, dtype=dtype), np.random.default_rng(0).integers(0, 6, (4, 30))
    arguments = targets, np.array([120, 77, 20, 9]), np.array([30, 11, 25, 0])
    theirs = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.CTCLoss(6, reduction, True)(theirs.log_softmax(2), *map(torch.tensor, arguments))
    expected.sum().backward()
    actual, pullback = td.vjp(lambda x: nn.CTCLoss(6, reduction, True)(nn.log_softmax(x), *arguments), logits)
    close(actual, expected.detach(), tolerance)
    close(pullback(td.ones_like(actual))[0], theirs.grad, tolerance)
