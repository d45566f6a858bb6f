"""The special functions as primitives, each with its formula and its derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from treadle.ir.dtypes import DType
from treadle.ir.graph.node import Node
from treadle.ir.shapes.sizes import Shape
from treadle.primitives.arithmetic import div, mul, sub
from treadle.primitives.elementwise import Partial, add
from treadle.primitives.transcendental import exp
from treadle.special.formula import Derivatives, Formula, GrowingDerivatives
from treadle.special.formulas import bessel, incomplete, normal
from treadle.special.formulas import gamma as gammas

#: Orders beyond this go to `polygamma_of_orders`, as do those that are not known while tracing.
MAX_FIXED_ORDER = 10**6


class Polygamma(Formula):
    attr_names = ("order",)

    def infer(self, inputs: Sequence[Node], order: int) -> tuple[Shape, DType]:
        if not 1 <= order <= 2 * MAX_FIXED_ORDER:
            raise ValueError(f"{self.name} cannot have the order {order}.")
        return super().infer(inputs)


polygamma: Polygamma = Polygamma(
    "polygamma",
    gammas.polygamma,
    lambda t, out, x: mul(t, polygamma.bind((x,), out.attrs[0] + 1)),
    cost=120,
    in_float64=True,
)
polygamma_of_orders: Formula = Formula(
    "polygamma_of_orders",
    gammas.polygamma_of_orders,
    None,
    lambda t, out, n, x: mul(t, polygamma_of_orders(add(n, 1), x)),
    cost=1500,
    in_float64=True,
)
digamma = Formula("digamma", gammas.digamma, lambda t, out, x: mul(t, polygamma.bind((x,), 1)), cost=110)
gammaln = Formula("gammaln", gammas.log_gamma, lambda t, out, x: mul(t, digamma(x)), cost=110)
gamma = Formula("gamma", gammas.gamma, lambda t, out, x: mul(t, mul(out, digamma(x))), cost=200)

betaln_slope = Derivatives("betaln_slope", gammas.log_beta_slope, cost=200)
betaln = Formula(
    "betaln",
    gammas.log_beta,
    betaln_slope.scaling(0, 0),
    lambda t, out, a, b: mul(t, betaln_slope.bind((b, a), (0, 0))),
    cost=350,
)


def _over_gaussian(scale: float, factor: float) -> Partial:
    """The rule of a quantile function, whose slope is `factor * exp(scale * out**2)`."""

    def rule(t: Node, out: Node, x: Node) -> Node:
        root = exp(mul(mul(out, out), scale / 2))  # the slope is finite a little beyond where exp is
        return mul(t, mul(mul(root, factor), root))

    return rule


erfinv = Formula("erfinv", normal.erfinv, _over_gaussian(1, math.sqrt(math.pi) / 2), cost=110)
erfcinv = Formula("erfcinv", normal.erfcinv, _over_gaussian(1, -math.sqrt(math.pi) / 2), cost=110)
ndtri = Formula("ndtri", normal.ndtri, _over_gaussian(0.5, math.sqrt(2 * math.pi)), cost=110)
logit = Formula("logit", normal.logit, lambda t, out, p: div(t, mul(p, sub(1, p))), cost=50)

erfcx_derivative = GrowingDerivatives("erfcx_derivative", normal.erfcx, cost=150)
normal_density = Derivatives("normal_density", normal.normal_density, cost=30)
log_ndtr_slope = Derivatives("log_ndtr_slope", normal.log_ndtr_slope, cost=110)
erfcx = Formula("erfcx", normal.erfcx, erfcx_derivative.scaling(1), cost=110)
ndtr = Formula("ndtr", normal.ndtr, normal_density.scaling(0), cost=110)
log_ndtr = Formula("log_ndtr", normal.log_ndtr, log_ndtr_slope.scaling(0), cost=110)

i1_derivative = GrowingDerivatives("i1_derivative", partial(bessel.bessel_i, 1), cost=200)
i0e_derivative = Derivatives("i0e_derivative", partial(bessel.scaled_bessel_i, 0), cost=200)
i1e_derivative = Derivatives("i1e_derivative", partial(bessel.scaled_bessel_i, 1), cost=200)
i1 = Formula("i1", i1_derivative.formula, i1_derivative.scaling(1), cost=110)
i0 = Formula("i0", partial(bessel.bessel_i, 0), lambda t, out, x: mul(t, i1(x)), cost=110)
i0e = Formula("i0e", i0e_derivative.formula, i0e_derivative.scaling(1), cost=110)
i1e = Formula("i1e", i1e_derivative.formula, i1e_derivative.scaling(1), cost=110)

gamma_density = Derivatives("gamma_density", incomplete.gamma_density, cost=150)
gammainc_derivative = Derivatives("gammainc_derivative", lambda a, x: incomplete.gamma_tails(a, x)[0], cost=1500)
gammainc = Formula(
    "gammainc",
    gammainc_derivative.formula,
    gammainc_derivative.scaling(1, 0),
    gamma_density.scaling(0, 0),
    cost=600,
    in_float64=True,
)
gammaincc = Formula(
    "gammaincc",
    lambda a, x: incomplete.gamma_tails(a, x)[1],
    gammainc_derivative.scaling(1, 0, negated=True),
    gamma_density.scaling(0, 0, negated=True),
    cost=600,
    in_float64=True,
)

beta_density = Derivatives("beta_density", incomplete.beta_density, cost=400)
betainc_derivative = Derivatives("betainc_derivative", incomplete.betainc, cost=3000)
betainc = Formula(
    "betainc",
    incomplete.betainc,
    betainc_derivative.scaling(1, 0, 0),
    betainc_derivative.scaling(0, 1, 0),
    beta_density.scaling(0, 0, 0),
    cost=1200,
    in_float64=True,
)
