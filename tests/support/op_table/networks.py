"""Activations, normalisation, pooling, resampling and losses."""

import itertools

import numpy as np
import scipy.ndimage
import scipy.special
from scipy.special import expit

from tests.support.op_table.row import Op
from treadle import nn

IMAGE, PAIR = (2, 4, 5, 6), ((3, 4), (3, 4))
LABELS, WEIGHT = np.array([3, 0, 3]), np.array([0.5, 2, 1, 3])
CHANCES = np.linspace(0, 1, 12).reshape(3, 4)


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def smoothed_cross_entropy(x):
    target = 0.9 * np.eye(4)[LABELS] + 0.1 / 4
    return -(WEIGHT * target * scipy.special.log_softmax(x, 1)).sum() / WEIGHT[LABELS].sum()


def zoomed(x, **options):
    return scipy.ndimage.zoom(x, (1, 1, 8 / 5, 4 / 6), order=1, mode="nearest", **options)


def pooled(reduce, x, fill):
    """Windows of 3 by 3, with a stride of 2 and a padding of 1."""
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=fill)
    return reduce(np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::2, ::2], (4, 5))


def in_spans(reduce, x, spans):
    return np.stack([reduce(x[..., start:stop], -1) for start, stop in spans], -1)


def rotated(x, traditional):
    """The first 6 features as complex numbers, turned from position 2 on."""
    first, second = (slice(0, 6, 2), slice(1, 6, 2)) if traditional else (slice(0, 3), slice(3, 6))
    z = (x[..., first] + 1j * x[..., second]) * np.exp(
        1j * np.outer(2 + np.arange(x.shape[-2]), 1e4 ** -(np.r_[:3] / 3))
    )
    y = x.copy()
    y[..., first], y[..., second] = z.real, z.imag
    return y


def sampled(x, grid, mode):
    """Linear interpolation with the corners aligned."""
    places = np.moveaxis((grid[..., ::-1] + 1) / 2 * (np.array(x.shape[2:]) - 1), -1, 1)
    return np.array(
        [
            [scipy.ndimage.map_coordinates(plane, at, order=1, mode=mode) for plane in image]
            for image, at in zip(x, places)
        ]
    )


def mapped_centres(theta):
    points = np.stack(np.broadcast_arrays(np.r_[-3:4:2] / 4, np.c_[-2:3:2] / 3, 1), -1)
    return np.einsum("hwj,nij->nhwi", points, theta)


def over_alignments(scores, target, blank=0):
    """The CTC loss of `(time, classes)`, from every path there is."""
    steps, classes = scores.shape
    paths = itertools.product(range(classes), repeat=steps)
    kept = [path for path in paths if [c for c, _ in itertools.groupby(path) if c != blank] == list(target)]
    return -np.logaddexp.reduce([-np.inf, *(scores[range(steps), path].sum() for path in kept)])


THIRDS = ((0, 3), (2, 5), (4, 7))  # of 7 elements

OPS = {
    "max_pool2d": Op(lambda x: nn.max_pool2d(x, 3, 2, 1), lambda x: pooled(np.max, x, -np.inf), (IMAGE,)),
    "max_pool1d with ceil_mode": Op(
        lambda x: nn.max_pool1d(x, 7, ceil_mode=True), lambda x: in_spans(np.max, x, [(0, 7), (7, 14), (14, 19)])
    ),
    "avg_pool2d": Op(lambda x: nn.avg_pool2d(x, 3, 2, 1), lambda x: pooled(np.mean, x, 0), (IMAGE,)),
    "avg_pool2d without the padding": Op(
        lambda x: nn.avg_pool2d(x, 3, 2, 1, count_include_pad=False), lambda x: pooled(np.nanmean, x, np.nan), (IMAGE,)
    ),
    "adaptive_avg_pool1d": Op(
        lambda x: nn.adaptive_avg_pool1d(x, 3), lambda x: in_spans(np.mean, x, THIRDS), ((2, 7),)
    ),
    "adaptive_max_pool1d": Op(lambda x: nn.adaptive_max_pool1d(x, 3), lambda x: in_spans(np.max, x, THIRDS), ((2, 7),)),
    "relu6": Op(lambda x: nn.relu6(4 * x), lambda x: np.clip(4 * x, 0, 6)),
    "leaky_relu": Op(lambda x: nn.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x)),
    "elu": Op(lambda x: nn.elu(x, 0.5), lambda x: np.where(x > 0, x, 0.5 * np.expm1(x))),
    "softplus": Op(lambda x: nn.softplus(x, 2), lambda x: np.log1p(np.exp(2 * x)) / 2),
    "logsigmoid": Op(nn.logsigmoid, scipy.special.log_expit),
    "mish": Op(nn.mish, lambda x: x * np.tanh(np.log1p(np.exp(x)))),
    "hardswish": Op(lambda x: nn.hardswish(3 * x), lambda x: 3 * x * np.clip(x / 2 + 0.5, 0, 1)),
    "glu": Op(nn.glu, lambda x: x[:, :2] * expit(x[:, 2:]), PAIR[:1]),
    "embedding": Op(lambda w: nn.embedding(LABELS, w), lambda w: w[LABELS], ((4, 5),)),
    "sparse embedding": Op(lambda w: nn.embedding(LABELS, w, sparse=True), lambda w: w[LABELS], ((4, 5),)),
    "embedding_bag": Op(lambda w: nn.embedding_bag([[3, 0, 3]], w), lambda w: w[LABELS].mean(0)[None], ((4, 5),)),
    "embedding_bag of maxima": Op(
        lambda w: nn.embedding_bag([1, 2, 0], w, [0, 2], mode="max"),
        lambda w: np.stack([w[1:3].max(0), w[0]]),
        ((4, 5),),
    ),
    "weighted embedding_bag": Op(
        lambda w, s: nn.embedding_bag(LABELS, w, [0], mode="sum", sparse=True, per_sample_weights=s),
        lambda w, s: s[None] @ w[LABELS],
        ((4, 5), (3,)),
    ),
    "normalize": Op(nn.normalize, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    "normalize by the 3-norm": Op(lambda x: nn.normalize(x, 3, 0), lambda x: x / np.linalg.norm(x, 3, 0)),
    "cosine_similarity": Op(
        lambda x, y: nn.cosine_similarity(x, y, -1),
        lambda x, y: (x * y).sum(-1) / np.linalg.norm(x, axis=-1) / np.linalg.norm(y, axis=-1),
        ((2, 1, 19), (3, 19)),
    ),
    "rope": Op(lambda x: nn.rope(x, 6, offset=2), lambda x: rotated(x, False), ((2, 5, 9),)),
    "rope, traditional": Op(lambda x: nn.rope(x, traditional=True, offset=2), lambda x: rotated(x, True), ((5, 6),)),
    "grid_sample": Op(
        lambda x, grid: nn.grid_sample(x, grid / 2, align_corners=True),
        lambda x, grid: sampled(x, grid / 2, "grid-constant"),
        ((2, 3, 5, 4), (2, 3, 4, 2)),
    ),
    "affine_grid": Op(lambda theta: nn.affine_grid(theta, (2, 1, 3, 4)), mapped_centres, ((2, 2, 3),)),
    "ctc_loss": Op(
        lambda x: nn.ctc_loss(x, np.array([[1, 1], [2, 0]]), np.array([4, 3]), np.array([2, 1])),
        lambda x: (over_alignments(x[:, 0], [1, 1]) / 2 + over_alignments(x[:3, 1], [2])) / 2,
        ((4, 2, 3),),
    ),
    "batch_norm in training": Op(
        lambda x, w, b: nn.batch_norm(x, None, None, w, b, True),
        lambda x, w, b: standardized(x, (0, 2)) * w[:, None] + b[:, None],
        ((3, 4, 5), (4,), (4,)),
    ),
    "batch_norm": Op(
        nn.batch_norm, lambda x, m, v, w: (x - m) / np.sqrt(v + 1e-5) * w, ((3, 4), *[(4,)] * 3), positive=True
    ),
    "group_norm": Op(
        lambda x, w: nn.group_norm(x, 2, w),
        lambda x, w: standardized(x.reshape(2, 2, -1), -1).reshape(IMAGE) * w[:, None, None],
        (IMAGE, (4,)),
    ),
    "interpolate": Op(lambda x: nn.interpolate(x, None, (2, 3)), lambda x: x.repeat(2, 2).repeat(3, 3), (IMAGE,)),
    "pixel_shuffle": Op(
        lambda x: nn.pixel_shuffle(x, 2),
        lambda x: sum(np.kron(x[:, [n]], np.eye(4)[n].reshape(2, 2)) for n in range(4)),
        (IMAGE,),
    ),
    "pixel_unshuffle": Op(
        lambda x: nn.pixel_unshuffle(x, 2),
        lambda x: np.stack([plane[i::2, j::2] for plane in x for i, j in np.ndindex(2, 2)]),
        ((3, 4, 6),),
    ),
    "interpolate, bilinear": Op(
        lambda x: nn.interpolate(x, (8, 4), mode="bilinear"), lambda x: zoomed(x, grid_mode=True), (IMAGE,)
    ),
    "interpolate, aligned": Op(lambda x: nn.interpolate(x, (8, 4), None, "bilinear", True), zoomed, (IMAGE,)),
    "cross_entropy, weighted and smoothed": Op(
        lambda x: nn.cross_entropy(x, LABELS, WEIGHT, label_smoothing=0.1), smoothed_cross_entropy, PAIR[:1]
    ),
    "nll_loss": Op(lambda x: nn.nll_loss(x, LABELS, ignore_index=0), lambda x: -x[::2, 3].mean(), PAIR[:1]),
    "l1_loss": Op(nn.l1_loss, lambda x, y: abs(x - y).mean(), PAIR),
    "huber_loss": Op(lambda x, y: nn.huber_loss(x, y, "none", 0.7), lambda x, y: scipy.special.huber(0.7, x - y), PAIR),
    "binary_cross_entropy_with_logits": Op(
        lambda x: nn.binary_cross_entropy_with_logits(x, CHANCES, pos_weight=WEIGHT),
        lambda x: -(WEIGHT * CHANCES * np.log(expit(x)) + (1 - CHANCES) * np.log(expit(-x))).mean(),
        PAIR[:1],
    ),
    "kl_div": Op(
        lambda x: nn.kl_div(x, CHANCES, reduction="batchmean"),
        lambda x: scipy.special.rel_entr(CHANCES, np.exp(x)).sum() / 3,
        PAIR[:1],
    ),
}
