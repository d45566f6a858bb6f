"""Optimisers and learning-rate schedules. The update rules are PyTorch's."""

from treadle.optim.clipping import clip_grad_norm
from treadle.optim.optimizer import Optimizer
from treadle.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from treadle.optim.schedules import cosine_decay, exponential_decay, join_schedules, linear_schedule

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "SparseAdam",
    "clip_grad_norm",
    "cosine_decay",
    "exponential_decay",
    "join_schedules",
    "linear_schedule",
]
