"""Plain data as JSON and back: numbers, strings, tuples, dtypes, literals and sizes."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from treadle.ir import dtypes
from treadle.ir.dtypes import DType, little_endian
from treadle.ir.errors import GraphError
from treadle.ir.graph import limits
from treadle.ir.graph.leaves import Literal
from treadle.ir.shapes.polynomials import Operation
from treadle.ir.shapes.shape_env import ShapeEnv
from treadle.ir.shapes.sizes import Size, Symbolic, Terms, larger, simplest, smaller, symbol

_DTYPES = {dtype.name: dtype for dtype in dtypes.KIND}
_HEX = re.compile("[0-9a-f]*")


def encode(value: Any) -> Any:
    if isinstance(value, Symbolic):
        value = simplest(value)
    if isinstance(value, np.bool_ | np.integer | np.str_):
        value = value.item()
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, tuple):
        return list(map(encode, value))
    if isinstance(value, float):
        return {"float": repr(float(value))}  # JSON has no NaN or infinity
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, Literal):
        dtype = value.array.dtype
        return {"literal": [dtype.name, value.array.astype(little_endian(dtype)).tobytes().hex()]}
    if isinstance(value, Symbolic):
        return {"size": _encoded_terms(value.terms)}
    raise GraphError(f"A file has no way to hold {value!r:.60}, which is a {type(value).__name__}.")


def _encoded_terms(terms: Terms) -> list[Any]:
    def factor(f: str) -> Any:
        if not isinstance(f, Operation):
            return f
        if f.kind == "//":
            return {"quotient": [_encoded_terms(f.left), f.divisor]}
        return {f.kind: [_encoded_terms(f.left), _encoded_terms(f.right)]}

    return sorted(([scale, *map(factor, monomial)] for monomial, scale in terms), key=repr)


def decode(data: Any, shape_env: ShapeEnv, depth: int = 0) -> Any:
    """Plain data from JSON. Sizes are built from the names in `shape_env`, which must be live."""
    limits.at_most(limits.MAX_DEPTH, depth, "levels of nesting in a value")
    match data:
        case None | bool() | str():
            return data
        case int():
            return _integer(data)
        case [*items]:
            return tuple([decode(item, shape_env, depth + 1) for item in items])
        case {"float": str(digits)}:
            return float(digits)
        case {"dtype": name}:
            return dtype_named(name)
        case {"literal": [name, str(digits)]}:
            return _literal(dtype_named(name), digits)
        case {"size": terms}:
            limits.at_most(limits.MAX_FACTORS, _count_factors(terms, 0), "factors in a size")
            return _size(terms, shape_env)
    raise malformed("a value", data)


def malformed(what: str, data: Any) -> GraphError:
    return GraphError(f"{data!r:.80} is not {what}.")


def dtype_named(name: Any) -> DType:
    if not isinstance(name, str) or name not in _DTYPES:
        raise malformed("a dtype", name)
    return _DTYPES[name]


def position(data: Any, count: int, what: str) -> int:
    """`data`, checked to be an int in `range(count)`."""
    if type(data) is not int or not 0 <= data < count:
        raise malformed(f"the number of one of the {count} {what}", data)
    return data


def decode_size(data: Any, shape_env: ShapeEnv) -> Size:
    size = decode(data, shape_env)
    if type(size) is not int and not isinstance(size, Symbolic):
        raise malformed("a size", data)
    return size


def _integer(data: Any) -> int:
    if type(data) is not int or not -(2**63) <= data < 2**63:
        raise malformed("an integer of 64 bits", data)
    return data


def _literal(dtype: DType, digits: str) -> Literal:
    is_valid = digits in ("00", "01") if dtype is dtypes.bool_ else len(digits) == 2 * dtype.itemsize
    if not (is_valid and _HEX.fullmatch(digits)):
        raise malformed(f"the bytes of one {dtype}", digits)
    return Literal(np.frombuffer(bytes.fromhex(digits), little_endian(dtype)).astype(dtype).reshape(()))


def _count_factors(terms: Any, depth: int) -> int:
    """Count the factors in a stored size, and check its form and that arithmetic on it will be quick."""
    limits.at_most(limits.MAX_DEPTH, depth, "levels of quotients in a size")
    if not isinstance(terms, list) or not all(isinstance(term, list) and term for term in terms):
        raise malformed("a list of terms", terms)
    limits.at_most(limits.MAX_WEIGHT, sum(1 << min(len(term) - 1, 64) for term in terms), "terms in a size")
    count = len(terms)
    for factor in (factor for term in terms for factor in term[1:]):
        match factor:
            case str():
                count += 1
            case dict() if len(factor) != 1:
                raise malformed("a factor of a size", factor)
            case {"quotient": [dividend, divisor]} if _integer(divisor) > 0:
                count += _count_factors(dividend, depth + 1)
            case {"min": [left, right]} | {"max": [left, right]}:
                count += _count_factors(left, depth + 1) + _count_factors(right, depth + 1)
            case _:
                raise malformed("a factor of a size", factor)
    return count


def _size(terms: list[Any], shape_env: ShapeEnv) -> Size:
    """Rebuild a size by arithmetic, which keeps the invariants of sizes, such as that no factor is negative."""
    total: Size = 0
    for scale, *factors in terms:
        term: Size = _integer(scale)
        for factor in factors:
            term = term * _factor(factor, shape_env)
            limits.at_most(limits.MAX_WEIGHT, limits.weight(term), "terms in a size")
        total = total + term
    return total if isinstance(total, Symbolic) else _integer(total)


def _factor(factor: Any, shape_env: ShapeEnv) -> Size:
    match factor:
        case {"quotient": [dividend, divisor]}:
            return _size(dividend, shape_env) // divisor
        case {"min": [left, right]}:
            return smaller(_size(left, shape_env), _size(right, shape_env))
        case {"max": [left, right]}:
            return larger(_size(left, shape_env), _size(right, shape_env))
    if factor not in shape_env.examples:
        raise malformed("the name of one of the program's sizes", factor)
    return symbol(factor, shape_env)
