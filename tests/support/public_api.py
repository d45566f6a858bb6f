"""The public names and their signatures. `python -m tests.support.public_api` adds what is new to the snapshot of them.

A name is public if it is in the `__all__` of `treadle` or of a module listed there. So are the members of a public
class, unless they begin with an underscore or the class has an `__all__` that leaves them out.
"""

import argparse
import ast
import inspect
import json
import re
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import treadle as td
from treadle import cli

SNAPSHOT = Path(__file__).parents[1] / "stored" / "api.json"

#: Users are handed these, and never make one. So only their members are public.
GIVEN = {
    "td.Array",
    "td.Device",
    "td.Graph",
    "td.Node",
    "td.Program",
    "td.Stream",
    "td.distributed.Group",
}
#: Dunder methods that every object has in some form, or that come and go with Python's versions.
PLUMBING = re.compile(
    "__(init|new|post_init|init_subclass|class_getitem|replace|annotate(_func)?|getnewargs"
    "|(get|set|del)attr|getattribute|(get|set)state|reduce|repr|str)__"
)


def unnamed_classes():
    """Those that have no public name, by an expression that gives one."""
    function = td.jit(lambda: None, profiling=True)
    return {
        "td.jit()": function,
        "td.jit().cache_info()": function.cache_info(),
        "td.jit().get_profile()": function.get_profile(),
        "td.Array.at[]": td.zeros(1).at[0],
        "td.__array_namespace_info__()": td.__array_namespace_info__(),
    }


def parameters(function):
    """As they would be written, with no annotations."""
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else Shown(p.default))
        for p in signature.parameters.values()
    ]
    text = str(inspect.Signature(bare))[1:-1]
    return [part.replace("\0", ", ") for part in text.split(", ") if part]


class Shown:
    def __init__(self, value):
        self.text = getattr(value, "__name__", None) or re.sub(r"<.*>", "...", repr(value))

    def __repr__(self):
        return self.text.replace(", ", "\0")


def assigned_attributes(cls):
    """Those that its own methods set on `self`."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    except OSError:
        return []
    stores = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]
    return [node.attr for node in stores if isinstance(node.value, ast.Name) and node.value.id == "self"]


def members(cls, public_classes):
    """Those that it does not inherit from a public class, or from one of Python's."""
    inherited = {ancestor for base in cls.__mro__[1:] if base in public_classes for ancestor in base.__mro__}
    own = [base for base in cls.__mro__ if base not in inherited and base.__module__.startswith("treadle")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base), *assigned_attributes(base))}
    for name in sorted(getattr(cls, "__all__", names)):
        member = inspect.getattr_static(cls, name, None)
        is_method = inspect.isfunction(member) or inspect.isfunction(getattr(cls, name, None))
        is_special = name.endswith("__") and is_method and not PLUMBING.fullmatch(name)
        if is_special and name != "__call__":
            yield name, None
        elif is_special or not name.startswith("_"):
            yield name, parameters(member.__get__(cls)) if inspect.isfunction(member) else None


def named_values(prefix, module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{prefix}.{name}", value
        if isinstance(value, ModuleType):
            yield from named_values(f"{prefix}.{name}", value)


def command_lines():
    (commands,) = (action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        yield f"treadle {command}", [action.dest for action in parser._actions if not action.option_strings]
        yield from (
            (f"treadle {command} {flag}", None) for action in parser._actions[1:] for flag in action.option_strings
        )


def current():
    """For each name its parameters, or None if it is not called."""
    values = dict(named_values("td", td))
    classes = {name: value for name, value in values.items() if isinstance(value, type)}
    api = dict.fromkeys(["td.__version__", "td.__array_api_version__"]) | dict(command_lines())
    for name, value in values.items():
        is_error = isinstance(value, type) and issubclass(value, BaseException)
        api[name] = parameters(value) if callable(value) and name not in GIVEN and not is_error else None
        bases = [base for base in getattr(value, "__mro__", ())[1:-1] if is_error or base in classes.values()]
        api |= dict.fromkeys(f"{name} is a {base.__name__}" for base in bases if base not in Exception.__mro__)
    for name, cls in (classes | {name: type(value) for name, value in unnamed_classes().items()}).items():
        api |= {f"{name}.{member}": found for member, found in members(cls, set(classes.values()))}
    return dict(sorted(api.items()))


def as_signature(parts):
    """A signature of these parameters, whose defaults are their own texts."""
    quoted = [f"{name}={default!r}" if default else name for name, _, default in (p.partition("=") for p in parts)]
    return inspect.signature(eval(f"lambda {', '.join(quoted)}: None"))


def keeps_default(old, new):
    """`dtype=None` is the default dtype, which is float32 in any program that does not set it."""
    is_unpinned = (old.name, old.default, new.default) == ("dtype", "dtype('float32')", "None")
    return is_unpinned or old.default in (old.empty, new.default)


def serves(new, old):
    """Whether every call that the old parameters took means the same to the new ones."""
    if old is None or new is None:
        return old is None
    before, after = (list(as_signature(parts).parameters.values()) for parts in (old, new))
    by_name, successors = {p.name: p for p in after}, []
    for position, p in enumerate(before):
        if p.kind is p.VAR_KEYWORD:
            q = next((q for q in after if q.kind is p.kind), None)
        else:
            q = by_name.get(p.name) if p.kind is p.KEYWORD_ONLY else next(iter(after[position:]), None)
        is_widened = q and q.kind is q.POSITIONAL_OR_KEYWORD and p.kind in (p.POSITIONAL_ONLY, p.KEYWORD_ONLY)
        is_same = q and q.kind is p.kind and (q.name == p.name or p.kind is not p.POSITIONAL_OR_KEYWORD)
        if not (is_widened or is_same) or not keeps_default(p, q):
            return False
        successors.append(q)
    return all(
        q in successors or q.default is not q.empty or q.kind in (q.VAR_POSITIONAL, q.VAR_KEYWORD) for q in after
    )


def broken(old, new):
    """The names of the old interface that the new one does not serve."""
    return [name for name in old if name not in new or not serves(new[name], old[name])]


if __name__ == "__main__":
    api = current()
    if lost := broken(json.loads(SNAPSHOT.read_text()) if SNAPSHOT.exists() else {}, api):
        sys.exit(f"Programs that use these would stop working: {', '.join(lost)}")
    SNAPSHOT.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in api.items()) + "\n}\n")
