"""The rules for ATen ops. Importing a module here registers its rules."""

from treadle.importers.torch.rules import activations as activations
from treadle.importers.torch.rules import attention as attention
from treadle.importers.torch.rules import control as control
from treadle.importers.torch.rules import creation as creation
from treadle.importers.torch.rules import draws as draws
from treadle.importers.torch.rules import embeddings as embeddings
from treadle.importers.torch.rules import indexing as indexing
from treadle.importers.torch.rules import linalg as linalg
from treadle.importers.torch.rules import norms as norms
from treadle.importers.torch.rules import padding as padding
from treadle.importers.torch.rules import pointwise as pointwise
from treadle.importers.torch.rules import pooling as pooling
from treadle.importers.torch.rules import products as products
from treadle.importers.torch.rules import recurrent as recurrent
from treadle.importers.torch.rules import reductions as reductions
from treadle.importers.torch.rules import resampling as resampling
from treadle.importers.torch.rules import sizes as sizes
from treadle.importers.torch.rules import sorting as sorting
from treadle.importers.torch.rules import strides as strides
from treadle.importers.torch.rules import views as views
from treadle.importers.torch.rules.registry import RULES as RULES
