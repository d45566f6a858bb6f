"""Optimisers and learning-rate schedules. The update rules are PyTorch's."""

from treadle.optim.clipping import clip_grad_norm
from treadle.optim.optimizer import Optimizer
from treadle.optim.rules import SGD, Adam, AdamW
from treadle.optim.schedules import cosine_decay, join_schedules, linear_schedule

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "clip_grad_norm",
    "cosine_decay",
    "join_schedules",
    "linear_schedule",
]
