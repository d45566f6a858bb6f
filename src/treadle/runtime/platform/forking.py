"""Fork handlers, on systems that have `fork`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial


def around_fork(before: Callable[[], None], after: Callable[[bool], None]) -> None:
    """Call these on the thread that forks. `after` runs in both processes, and is told whether it is in the child."""
    os.register_at_fork(before=before, after_in_parent=partial(after, False), after_in_child=partial(after, True))
