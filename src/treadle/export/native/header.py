"""The C header, which is also the exported program's manual."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from string import Template

from treadle.backends.cpu.llvm.target import Target
from treadle.export.native.interface import RANDOM_STATE, Argument, Interface
from treadle.export.native.statuses import OK, TOO_LARGE, WRONG_WEIGHTS, Statuses
from treadle.ir.dtypes import DType, bool_, float32, float64, is_complex, is_narrow, real_dtype
from treadle.ir.shapes.sizes import Shape

_HEADER = Template("""\
$introduction
#ifndef TREADLE_EXPORT_${name}_H
#define TREADLE_EXPORT_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

$about_weights
$constants

$about_workspace
size_t ${name}_workspace_size($sizes);

$about_run
int ${name}_run(
    $parameters);

/* What a status means. */
static inline const char *${name}_status_message(int status) {
    switch (status) {
$cases
    default: return "Not a status of ${name}_run.";
    }
}

#ifdef __cplusplus
}
#endif

#endif
""")


def header_for(interface: Interface, statuses: Statuses, target: Target) -> str:
    name, weights = interface.name, interface.weights
    sizes = [f"int64_t /* {size} */" for size in interface.sizes]  # a size's name may be a keyword or a macro
    arrays = [
        f"{'' if x.is_written else 'const '}{_c_type(x.type.dtype)} *{x.name}"
        for x in (*interface.inputs, *interface.outputs)
    ]
    parameters = [f"{'' if weights.is_written else 'const '}void *weights", "void *workspace", *sizes, *arrays]
    constants = {"WEIGHTS_SIZE": weights.nbytes}
    if offset := next((entry.offset for entry in weights.entries if entry.name == RANDOM_STATE), None):
        constants["RANDOM_STATE_OFFSET"] = offset
    constants |= {"OK": OK, "WRONG_WEIGHTS": WRONG_WEIGHTS, "TOO_LARGE": TOO_LARGE}
    return _HEADER.substitute(
        name=name,
        introduction=_comment(
            f"{interface.function}, exported by Treadle for {target.triple} ({target.cpu}).",
            f"Link {name}.o with {target.system.libraries}.",
        ),
        about_weights=_about_weights(interface),
        constants="\n".join(f"#define {name.upper()}_{key} {value}" for key, value in constants.items()),
        about_workspace=_comment(
            f"The bytes of workspace that a call with these sizes needs, or 0 if {name}_run would refuse them.",
            *(["", "The sizes must meet these guards, where // rounds down:"] if interface.guards else []),
            *(f"  {guard.text}" for guard in interface.guards),
        ),
        sizes=", ".join(sizes) or "void",
        about_run=_about_run(interface),
        parameters=",\n    ".join(parameters),
        cases="\n".join(f"    case {n}: return {_string(message)};" for message, n in statuses.messages.items()),
    )


def _about_weights(interface: Interface) -> str:
    weights = interface.weights
    rows = [
        (str(x.offset), x.name, x.array.dtype.name, _shape(x.array.shape), "written" * x.is_written)
        for x in weights.entries
    ]
    return _comment(
        f"Read or map the whole of {interface.name}.weights at a multiple of 8 bytes, as malloc and mmap give.",
        "A call that succeeds updates those marked as written, so calls that overlap each need their own copy."
        if weights.is_written
        else "They are only read, so any number of threads may share them.",
        *_table([("offset", "name", "dtype", "shape", ""), *rows] if rows else []),
    )


def _about_run(interface: Interface) -> str:
    def row(argument: Argument, note: str) -> tuple[str, ...]:
        shape, dtype = argument.type
        held = "as pairs of real and imaginary parts" if is_complex(dtype) else "as bits" if is_narrow(dtype) else ""
        notes = ", ".join(filter(None, (note, "as 0 or 1" if dtype is bool_ else held)))
        return argument.name, argument.path, dtype.name, _shape(shape), notes

    rows = [row(argument, "updated in place" * argument.is_written) for argument in interface.inputs]
    return _comment(
        "Runs on the calling thread, allocates nothing, and keeps nothing of its own from call to call.",
        f"Returns 0, or one of the statuses that {interface.name}_status_message lists. After a failure the outputs",
        "are unspecified, and the weights and refs are as they were.",
        "",
        "The workspace may have any alignment and contents. Calls that overlap each need their own.",
        "Arrays are contiguous, row-major, and aligned as their C type. One that is written overlaps no other.",
        *_table([*rows, *(row(argument, "") for argument in interface.outputs)]),
    )


def _c_type(dtype: DType) -> str:
    if is_narrow(dtype) or dtype is bool_:
        return f"uint{8 * dtype.itemsize}_t"
    return {float32: "float", float64: "double"}.get(real_dtype(dtype)) or f"{dtype.name}_t"


def _shape(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _table(rows: Sequence[Iterable[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [""] * bool(rows) + ["  " + "  ".join(map(str.ljust, row, widths)) for row in rows]


def _comment(*lines: str) -> str:
    """A C comment, sanitised so that the user's names cannot end it, begin another or make a trigraph."""
    lines = tuple(re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?\?)", " ", line) for line in lines)
    printable = ("".join(c if c.isprintable() else " " for c in line).rstrip("\\ ") for line in lines)
    return "\n".join(("/*", *(f" * {line}".rstrip() for line in printable), " */"))


def _string(text: str) -> str:
    escapes = {ord(character): "\\" + character for character in '"\\?'} | {ord("\n"): "\\n"}
    data = text.encode(errors="replace")
    return '"' + "".join(escapes.get(b) or (chr(b) if 32 <= b < 127 else f"\\{b:03o}") for b in data) + '"'
