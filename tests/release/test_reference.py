"""The reference lists every public name in its place, and the manual has no name that does not exist."""

import inspect
import re
from functools import reduce
from types import ModuleType

import pytest

import treadle as td
from tests.support.manual import PAGES, ROOT, links, rows, sections, spans

DOCS = ROOT / "docs"
REFERENCE = rows((DOCS / "reference.md").read_text())


def resolved(dotted, **roots):
    first, *rest = dotted.split(".")
    return reduce(getattr, rest, {"td": td, **roots}[first])


def modules(name="td"):
    yield name
    for member in resolved(name).__all__:
        if isinstance(resolved(f"{name}.{member}"), ModuleType):
            yield from modules(f"{name}.{member}")


def names_in(cells):
    """The spans that are one name, perhaps with its parameters."""
    return {found[1] for span in spans(" ".join(cells)) if (found := re.fullmatch(r"(\w+)(\(.*\))?", span))}


def public(module):
    return {name for name in module.__all__ if not isinstance(getattr(module, name), ModuleType)}


def test_the_top_level():
    listed = names_in(row["names"] for row in REFERENCE if row.keys() == {"group", "names"})
    assert listed == public(td) | {name for name in vars(td) if re.fullmatch("__array.*|__version__", name)}


@pytest.mark.parametrize("module", list(modules())[1:])
def test_a_submodule(module):
    """Its row has the names, or a link to a section whose tables have them."""
    (cell,) = (row["names"] for row in REFERENCE if spans(row.get("module", "")) == [module])
    if not links(cell):
        assert names_in([cell]) == public(resolved(module))
        return
    tables = (rows(sections((DOCS / page).read_text())[anchor]) for page, anchor in links(cell))
    assert public(resolved(module)) <= names_in([cell, *(x for table in tables for row in table for x in row.values())])


def examples():
    """An object for each row of the table of members."""
    weight = td.Ref(td.ones(2))
    jitted = td.jit(lambda x: x * weight, profiling=True)
    program = jitted.trace(td.ones(2))
    return {
        "td.jit(f)": jitted,
        "f.cache_info()": jitted.cache_info(),
        "f.get_profile()": jitted.get_profile(),
        "td.Program": program,
        "program.parameters": program.parameters,
        "td.RefEffect": next(iter(program.effects)),
        "td.Graph": program.graph,
        "td.Node": program.graph.outputs[0],
        "td.QuantizedArray": td.quantize(td.ones(32)),
        "td.ShapeDtype": td.ShapeDtype(2, td.float32),
        "td.SublinearMemoryConfig": td.SublinearMemoryConfig(),
        "td.MemoryBudgetError": td.MemoryBudgetError(""),
        "td.custom_jvp(f)": td.custom_jvp(td.sin),
        "td.custom_vjp(f)": td.custom_vjp(td.sin),
        "td.Device": td.cpu,
        "td.Stream": td.default_stream(td.cpu),
        "td.kernel.BlockSpec": td.kernel.BlockSpec(),
        "td.distributed.Group": td.distributed.init(),
    }


def members(value):
    """Those without an underscore that Python's own classes do not give it."""
    inherited = [kind for kind in type(value).__mro__ if not kind.__module__.startswith("treadle")]
    names = getattr(type(value), "__all__", dir(value))
    return {name for name in names if not name.startswith("_") and not any(hasattr(x, name) for x in inherited)}


def test_the_members_of_objects():
    listed = {spans(row["object"])[0]: names_in([row["members"]]) for row in REFERENCE if "object" in row}
    actual = {name: members(value) for name, value in examples().items()}
    assert listed == actual


@pytest.mark.parametrize("value", [td.Array, td.Ref])
def test_the_members_of_arrays(value):
    listed = names_in(row["members"] for row in REFERENCE if row.keys() == {"group", "members"})
    assert listed == {name for name in dir(value) if not name.startswith("_")}


@pytest.mark.parametrize("module", list(modules()))
def test_functions_and_classes_have_docstrings_and_signatures(module):
    values = {name: resolved(f"{module}.{name}") for name in public(resolved(module))}
    ours = {name: x for name, x in values.items() if callable(x) and x.__module__.startswith("treadle")}
    assert [name for name, x in ours.items() if not inspect.getdoc(x)] == []
    for value in ours.values():
        if not (isinstance(value, type) and issubclass(value, Exception)):
            inspect.signature(value)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_name_under_td_exists(page):
    for dotted in re.findall(r"\btd(?:\.\w+)+", " ".join(spans(page.read_text()))):
        resolved(dotted)


def test_the_names_that_newcomers_are_sent_to_exist():
    model = td.nn.Linear(1, 1)
    f = td.jit(model)
    roots = {"x": td.ones(1), "f": f, "program": f.trace(td.ones(1)), "model": model}
    roots["optimizer"] = td.optim.SGD(model.parameters(), 0.1)
    cells = [row["Treadle"] for row in rows(sections((DOCS / "coming-from.md").read_text())["names"])]
    assert len(cells) > 10
    for span in spans(" ".join(cells)):
        resolved(re.match(r"[\w.]+", span)[0], **roots)
