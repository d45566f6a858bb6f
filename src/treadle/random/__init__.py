"""Counter-based random numbers, from the Threefry cipher.

A key is a uint32 array of shape (2,), and the same key gives the same numbers. With no key, a function
advances a global state. That state is a `Ref`, so it works under `jit`, and lanes differ under `vmap`.
"""

from treadle.random.continuous import cauchy, exponential, gumbel, laplace, logistic, normal, truncated_normal, uniform
from treadle.random.discrete import bernoulli, categorical, choice, permutation, randint
from treadle.random.families import beta, binomial, dirichlet, gamma, multivariate_normal, poisson, t
from treadle.random.keys import _packed as _packed
from treadle.random.keys import _state as _state
from treadle.random.keys import bits, fold_in, get_state, key, seed, set_state, split

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "bits",
    "categorical",
    "cauchy",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "get_state",
    "gumbel",
    "key",
    "laplace",
    "logistic",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "seed",
    "set_state",
    "split",
    "t",
    "truncated_normal",
    "uniform",
]
