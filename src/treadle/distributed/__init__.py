"""One program on many processes, over MPI. Without a launcher there is one process, and MPI is not needed."""

from treadle.distributed.collectives import all_gather, all_sum, average_gradients, broadcast, reduce_scatter
from treadle.distributed.group import Group, init

__all__ = ["Group", "all_gather", "all_sum", "average_gradients", "broadcast", "init", "reduce_scatter"]
