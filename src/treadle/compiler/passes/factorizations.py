"""The algorithms for the operations of `primitives/lapack.py`. All compute in double precision.

small matrices                  one in each lane of a vector, unrolled if they are very small
larger real ones                in blocks over GEMM, with the threads on one matrix
the rest, and on other backends LAPACK, in a host step
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from treadle.compiler.capabilities import Capabilities
from treadle.compiler.machine import Machine
from treadle.compiler.passes.choosers import CHOOSERS
from treadle.compiler.routines import factorization as blocked
from treadle.compiler.routines.small_matrices import Method, fits_lanes, lanewise
from treadle.ir.dtypes import bool_, float64, int64, is_complex, widest
from treadle.ir.graph.node import Node, Type
from treadle.ir.shapes.sizes import Shape, Size, hint, product, same, smaller
from treadle.primitives import lapack
from treadle.primitives.arithmetic import maximum, mul, neg, remainder
from treadle.primitives.cofactors import cofactors
from treadle.primitives.effects import checked
from treadle.primitives.elementwise import cast, select
from treadle.primitives.host import OnHost, hosted
from treadle.primitives.indexing import concatenate, gather, scatter
from treadle.primitives.lapack import Triangle
from treadle.primitives.logic import and_, eq, ge, gt, le, lt, ne, not_, xor
from treadle.primitives.matmul import transposed
from treadle.primitives.reductions import reduce_max, reduce_min, reduce_sum
from treadle.primitives.transcendental import exp, log
from treadle.primitives.views import broadcast, empty, full, iota, move_axis, reshape, slice_, transpose

#: A lone matrix has no other lanes to share its scalar code, which is slower than rows in vectors beyond this size.
_MAX_SCALAR = 12
#: Jacobi's method takes several times LAPACK's arithmetic, which beyond this size costs more than a host step.
_MAX_JACOBI = 20
#: Beyond this size LAPACK divides and conquers, which gives other signs than QL.
_MAX_QL = 25
#: The derivatives of cofactors are sums over permutations, of which there are few up to this size.
_MAX_PERMUTED = 4
#: With fewer right-hand sides than this, each is solved alone.
_FEW_COLUMNS = 4

#: `(machine, *stacks, *attrs) -> results`, or None if it has no algorithm. Each stack has one leading axis.
Algorithm = Callable[..., Sequence[Node] | None]


def _algorithm(op: OnHost) -> Callable[[Algorithm], Algorithm]:
    """Register a function as the chooser of an operation. Its last result says which matrices failed."""

    def register(algorithm: Algorithm) -> Algorithm:
        def choose(backend: Capabilities, inputs: Sequence[Node], *attrs: Any) -> Node:
            stack, dtype = lapack.stack_shape(op.name, inputs), inputs[0].dtype
            is_native = lanewise in backend.routines and all(0 not in x.shape for x in inputs)
            results = is_native and algorithm(backend.machine, *(_flattened(x, stack) for x in inputs), *attrs)
            if not results:
                return hosted(op).bind(inputs, *attrs)
            parts = [reshape(cast.to(x, dtype), (*stack, product(x.shape[1:]))) for x in results]
            packed = concatenate(parts, len(stack))  # which the slices that unpack it cancel
            return reshape(packed, op.infer(inputs, *attrs)[0])

        CHOOSERS[op] = choose
        return algorithm

    return register


def _flattened(x: Node, stack: Shape) -> Node:
    """The stack with one leading axis. A matrix that is shared stays one matrix."""
    if (matrix := _under_transpose(x)) is not None:
        return transposed(_flattened(matrix, stack))
    if x.op is checked:
        return checked.bind([_flattened(x.inputs[0], stack), x.inputs[1]])
    if same(product(x.shape[:-2]), 1):
        return reshape(x, (1, *x.shape[-2:]))
    return reshape(broadcast(x, stack + x.shape[-2:]), (product(stack), *x.shape[-2:]))


def _under_transpose(x: Node) -> Node | None:
    """The matrices that `x` is the transposes of, if it is recorded so."""
    rank = len(x.shape)
    return x.inputs[0] if x.op is transpose and x.attrs[0] == (*range(rank - 2), rank - 1, rank - 2) else None


def _count(*stacks: Node) -> Size:
    return next((x.shape[0] for x in stacks if not same(x.shape[0], 1)), 1)


def _is_small(machine: Machine, *stacks: Node, others: Sequence[Shape] = ()) -> bool:
    """Whether these stacks should go one matrix to a lane, with room for `others` as well."""
    shapes, dtype = [*(x.shape[1:] for x in stacks), *others], widest(stacks[0].dtype)
    fills_lanes = 2 * hint(_count(*stacks)) > machine.lanes(float64)
    is_quick = fills_lanes or is_complex(dtype) or all(hint(n) <= _MAX_SCALAR for x in shapes for n in x)
    return fits_lanes(machine, shapes, dtype) and is_quick


def _in_lanes(
    name: str, stacks: Sequence[Node], results: Sequence[Shape | Type], *options: Any, **traits: Any
) -> list[Node]:
    """A method's results. Those that are given by a shape alone have the operands' dtype."""
    types = tuple(x if isinstance(x, Type) else Type(x, stacks[0].dtype) for x in results)
    return lanewise.apply(
        [broadcast(x, (_count(*stacks), *x.shape[1:])) for x in stacks], Method(name, types, options, **traits)
    )


_FAILED = Type((), bool_)


def _never_failing(results: Sequence[Node]) -> list[Node]:
    return [*results, full(results[0].shape[:1], False, bool_)]


def _spoiled(x: Node, failed: Node) -> list[Node]:
    """Matrices with NaN for those that failed, and which those are."""
    return [select(reshape(failed, (*failed.shape, 1, 1)), math.nan, x), failed]


def _diagonal(a: Node) -> Node:
    count, n, _ = a.shape
    return slice_.along(reshape(a, (count, n * n)), 1, 0, n, n + 1) if isinstance(n, int) else _gathered_diagonal(a)


def _gathered_diagonal(a: Node) -> Node:
    return gather(a, [iota(a.shape[0], 1), iota(a.shape[1]), iota(a.shape[1])])


def _any(flags: Node) -> Node:
    return reshape(reduce_max(flags, [1]), flags.shape[:1])


def _factorized(machine: Machine, op: blocked.InPlace, a: Node, *others: Node) -> list[Node]:
    """The results of a blocked factorisation, without its counters."""
    block = blocked.block_size(machine, smaller(*a.shape[1:]))
    counters = full((a.shape[0], (a.shape[1] + block - 1) // block + 1), 0, int64)
    workers = min(machine.threads, max(hint(a.shape[1]) // block - 1, 1))
    factored, _, *rest = op.apply([cast.to(a, float64), counters, *others], workers, block)
    return [factored, *rest]


@_algorithm(lapack.cholesky)
def _cholesky(machine: Machine, a: Node) -> Sequence[Node] | None:
    n = a.shape[1]
    if _is_small(machine, a):
        return _in_lanes("cholesky", [a], [(n, n), _FAILED])
    if is_complex(a.dtype):
        return None
    (upper,) = _factorized(machine, blocked.blocked_cholesky, a)
    failed = _any(not_(and_(gt(roots := _diagonal(upper), 0), lt(roots, math.inf))))
    return _spoiled(select(ge(iota(n, 1), iota(n)), transposed(upper), 0), failed)


def _lu_factors(machine: Machine, a: Node) -> list[Node] | None:
    """The factors in double precision, the pivots, and the order of the rows. CSE makes them once for each matrix."""
    if a.op is checked:
        results = _lu_factors(machine, a.inputs[0])
        return results and [checked.bind([x, a.inputs[1]]) for x in results]
    count, n, _ = a.shape
    if _is_small(machine, a, others=[(n, 2)]):
        return _in_lanes("lu", [a], [Type((n, n), widest(a.dtype)), *[Type((n,), int64)] * 2])
    if is_complex(a.dtype):
        return None
    room = empty((count, n), int64), broadcast(iota(n), (count, n)), empty((count, blocked.BlockedLu.STRIP, n), float64)
    return _factorized(machine, blocked.blocked_lu, a, *room)[:3]


@_algorithm(lapack.lu)
def _lu(machine: Machine, a: Node) -> Sequence[Node] | None:
    results = _lu_factors(machine, a)
    return results and _never_failing(results[:2])


@_algorithm(lapack.det)
def _det(machine: Machine, a: Node) -> Sequence[Node] | None:
    if _is_small(machine, a):
        return _never_failing([*_in_lanes("det", [a], [()]), *_in_lanes("slogdet", [a], [(), ()])])
    if is_complex(a.dtype) or not (results := _lu_factors(machine, a)):
        return None
    pivots, is_swapped = _diagonal(results[0]), ne(results[1], iota(a.shape[1]))
    flips = reduce_sum(cast.to(xor(lt(pivots, 0), is_swapped), int64), [1])
    sizes = maximum(pivots, neg(pivots))
    parity = select(eq(remainder(flips, 2), 0), full((), 1, float64), -1)
    sign, logarithm = select(eq(reduce_min(sizes, [1]), 0), 0, parity), reduce_sum(log(sizes), [1])
    return _never_failing([mul(sign, exp(logarithm)), sign, logarithm])


@_algorithm(lapack.solve)
def _solve(machine: Machine, a: Node, b: Node, triangle: Triangle) -> Sequence[Node] | None:
    count, (_, n, k) = _count(a, b), b.shape
    is_shared = same(a.shape[0], 1) and not same(count, 1)
    if _is_small(machine, a, b) and not (is_shared and hint(n) > _MAX_SCALAR // 2 and not is_complex(a.dtype)):
        if triangle:
            return _in_lanes("triangular", [a, b], [(n, k), _FAILED], triangle)
        return _in_lanes("solve", [a, b], [(n, k), _FAILED])
    if is_complex(a.dtype):
        return None
    b = cast.to(broadcast(b, (count, n, k)), float64)
    b = reshape(move_axis(b, 0, 1), (1, n, count * k)) if is_shared else b
    x, failed = _solve_triangular(machine, a, b, triangle) if triangle else _solve_by_lu(machine, a, b)
    return _spoiled(move_axis(reshape(x, (n, count, k)), 1, 0) if is_shared else x, broadcast(failed, (count,)))


def _solve_by_lu(machine: Machine, a: Node, b: Node) -> tuple[Node, Node]:
    """A transposed system, as in a backward pass, has the factors of the original."""
    original, stack = _under_transpose(a), iota(a.shape[0], 1)
    results = _lu_factors(machine, original or a)
    assert results
    factors, _, order = results
    if original is None:
        y, _ = _solve_triangular(machine, factors, gather(b, [stack, order]), "unit lower")
        return _solve_triangular(machine, factors, y, "upper")
    y, failed = _solve_triangular(machine, transposed(factors), b, "lower")
    x, _ = _solve_triangular(machine, transposed(factors), y, "unit upper")
    return scatter(empty(*x.type), x, [stack, order], unique=True), failed


def _solve_triangular(machine: Machine, a: Node, b: Node, triangle: Triangle) -> tuple[Node, Node]:
    original, is_unit, (count, n, k) = _under_transpose(a), "unit" in triangle, b.shape
    stored, options = cast.to(original or a, float64), ("lower" in triangle, is_unit, original is not None)
    failed = full((count,), False, bool_) if is_unit else _any(eq(_diagonal(stored), 0))
    if hint(k) < _FEW_COLUMNS:
        return transposed(blocked.substitution.apply([transposed(b), stored], k, *options)[0]), failed
    # The columns of a task stay in L2 if they can, but are enough to repay packing the triangle.
    width = max(machine.l2_bytes // (16 * hint(n)), 2 * machine.gemm_rows)
    rounds = -(-hint(k) // (width * machine.threads))
    tasks = 1 if hint(count) >= machine.enough_rows and rounds == 1 else rounds * machine.threads
    return blocked.triangular_solve.apply([b, stored], tasks, *options)[0], failed


@_algorithm(lapack.qr)
def _qr(machine: Machine, a: Node, complete: bool) -> Sequence[Node] | None:
    count, m, n = a.shape
    k = m if complete else smaller(m, n)
    if _is_small(machine, a, others=[(m, k)]):
        return _never_failing(_in_lanes("qr", [a], [(m, k), (k, n)], k))
    if is_complex(a.dtype):
        return None
    identity = broadcast(cast.to(eq(iota(k, 1), iota(m)), float64), (count, k, m))
    zeros = full((count, smaller(m, n), m), 0, float64)
    r, q, *_ = _factorized(machine, blocked.blocked_qr, transposed(a), identity, zeros, zeros)
    return _never_failing([transposed(q), select(le(iota(k, 1), iota(n)), slice_.along(transposed(r), 1, 0, k), 0)])


def _by_jacobi(machine: Machine, name: str, a: Node, *results: Shape) -> Sequence[Node] | None:
    fits = fits_lanes(machine, [a.shape[1:]] * 2, widest(a.dtype)) and hint(a.shape[1]) <= _MAX_JACOBI
    return _in_lanes(name, [a], [*results, _FAILED], cost=8) if fits else None


@_algorithm(lapack.eigh)
def _eigh(machine: Machine, a: Node) -> Sequence[Node] | None:
    """Complex vectors are given their phase afterwards, but real ones must have LAPACK's signs."""
    n = a.shape[1]
    if is_complex(a.dtype):
        return _by_jacobi(machine, "eigh", a, (n,), (n, n))
    is_small = isinstance(n, int) and n <= _MAX_QL
    return _in_lanes("symmetric_eigh", [a], [(n,), (n, n), _FAILED], cost=32, is_scalar=True) if is_small else None


@_algorithm(lapack.eigvalsh)
def _eigvalsh(machine: Machine, a: Node) -> Sequence[Node] | None:
    return _by_jacobi(machine, "eigvalsh", a, a.shape[2:])


@_algorithm(cofactors)
def _cofactors(machine: Machine, a: Node, *directions: Node) -> Sequence[Node] | None:
    shape = a.shape[1:]
    if not fits_lanes(machine, [shape] * 3, widest(a.dtype)) or (directions and hint(shape[0]) > _MAX_PERMUTED):
        return None
    return _in_lanes("cofactor_derivative" if directions else "cofactors", [a, *directions], [shape])
