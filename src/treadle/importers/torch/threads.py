"""Keeping Treadle's threads and PyTorch's from fighting for the cores."""

from __future__ import annotations

import ctypes
import os
from functools import lru_cache

import torch

import treadle as td

#: OpenMP's threads spin for some milliseconds after each op, on the cores that a program is about to need.
#: A program that takes longer than this gains more from their release than their next start costs.
WORTH_RELEASING = 500e-6
_SOFT = 1
_pause = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def take_cores(release: bool) -> None:
    _follow(torch.get_num_threads())
    if release and _pause:
        _pause(_SOFT)


@lru_cache(1)
def _follow(count: int) -> None:
    if not os.environ.get("TREADLE_NUM_THREADS", "").strip():
        td.set_num_threads(count)
