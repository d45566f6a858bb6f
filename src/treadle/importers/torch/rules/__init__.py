"""The rules for ATen ops. Importing a module here registers its rules."""

from treadle.importers.torch.rules import creation as creation
from treadle.importers.torch.rules import indexing as indexing
from treadle.importers.torch.rules import networks as networks
from treadle.importers.torch.rules import pointwise as pointwise
from treadle.importers.torch.rules import reductions as reductions
from treadle.importers.torch.rules import sizes as sizes
from treadle.importers.torch.rules import views as views
from treadle.importers.torch.rules.registry import RULES as RULES
