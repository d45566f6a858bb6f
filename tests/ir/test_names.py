import treadle as td
from treadle.ir.graph.verify import verify


@td.jit
def foo(x):
    return td.sin(x)


def names(function, *args):
    graph = td.jit(function).trace(*args).graph
    verify(graph)
    return [node.op_name.removeprefix("jit(<lambda>)/") for node in graph.nodes()]


def test_nested_calls_scopes_and_modules():
    model = td.nn.Sequential(td.nn.GELU())

    def bar(x):
        with td.named_scope("block"):
            return model(td.cos(foo(x)))

    assert "jit(foo)/sin" in [node.op_name for node in foo.trace(1.0).graph.nodes()]
    expected = {"jit(bar)/block/jit(foo)/sin", "jit(bar)/block/cos", "jit(bar)/block/Sequential/0/erf"}
    assert expected <= set(names(bar, 1.0))


def test_transforms_wrap_the_name():
    expected = {"jit(jvp(foo))/sin", "jit(jvp(foo))/cos", "jit(transpose(jvp(foo)))/mul"}
    assert expected <= set(names(lambda x: td.grad(foo)(x), 1.0))
    assert "jit(vmap(foo))/sin" in names(lambda x: td.vmap(foo)(x), td.ones(2))
    assert "jit(vmap(transpose(jvp(foo))))/mul" in names(lambda x: td.vmap(td.grad(foo))(x), td.ones(2))


def test_branches_and_loops():
    found = names(lambda x: td.cond(True, td.sin, td.cos, x), 1.0)
    assert {"cond[ branches=2 ]", "cond/branch_0_fun/cos", "cond/branch_1_fun/sin"} <= set(found)
    assert "scan/body/jit(foo)/sin" in names(lambda x: td.scan(lambda c, x: (c, foo(x)), 0, x), td.ones(2))
    found = names(lambda x: td.while_loop(lambda x: x < 3, td.exp, x), td.ones(()))
    assert {"while/body/exp", "while/cond/lt"} <= set(found)


def test_names_and_lines_survive_transforms_and_fusion():
    line = f"{__file__}:{foo.__wrapped__.__code__.co_firstlineno + 2}"
    program = td.jit(lambda x: td.scan(lambda c, _: (td.vmap(td.grad(foo))(c), None), x, length=2)).trace(td.ones(2))
    (cos,) = (node for node in program.optimized_graph.nodes() if node.op_type == "cos")
    assert (cos.op_name, cos.source) == ("jit(<lambda>)/scan/body/jit(vmap(jvp(foo)))/cos", line)
    assert f"{cos.op_name} ({line})" in program.explain()


def test_every_node_has_a_whole_name_and_its_own_line():
    td.ones(2) * 1.5  # the same number, on another line
    function = td.jit(lambda x: td.cond(x[0] > 1.5, lambda: x * 1.5, lambda: -x))
    program = function.trace(td.ones(2))
    line = f"{__file__}:{function.__wrapped__.__code__.co_firstlineno}"
    assert all(node.op_name.startswith("jit(<lambda>)/") for node in program.graph.nodes())
    assert {node.source for node in program.graph.nodes() if node.op_type != "input"} == {line}


def test_a_trace_allocates_nothing():
    td.reset_peak_memory()
    before = td.get_peak_memory()
    graph = td.jit(lambda: td.zeros((10**5, 10**5)) + 1).trace().graph
    assert [node.op_type for node in graph.nodes() if node.shape] == ["broadcast", "add"]
    assert td.get_peak_memory() == before
