"""`torch.compile(backend="treadle")`, beside the same script in eager PyTorch."""

import copy
import warnings

import pytest

from tests.support.helpers import compiled_modules, run_python

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(autouse=True)
def torch():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    return torch


@pytest.fixture
def compiled(torch):
    return lambda function, **options: torch.compile(function, backend="treadle", fullgraph=True, **options)


@pytest.fixture
def agree(torch):
    return lambda found, wanted: torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.fixture
def programs(monkeypatch):
    """The jitted functions that the backend makes."""
    from treadle.importers.torch.segments import Segment

    made, make = [], Segment._jitted
    monkeypatch.setattr(Segment, "_jitted", lambda *args: made.append(make(*args)) or made[-1])
    return made


def test_pytorch_finds_it_with_no_import_and_no_compiler():
    code = """
        import subprocess, sys
        script = "import torch; print(torch.compile(lambda x: (x * x).sum(), backend='treadle')(torch.arange(4.)))"
        print(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout)
    """
    assert run_python(code, PATH="", CXX="none") == "tensor(14.)"


def test_training_matches_at_changing_sizes_and_reaches_the_routines(torch, compiled, agree, programs):
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True, norm_first=True),
        nn.Flatten(),
        nn.Linear(128, 4),
    )
    twin = copy.deepcopy(model)
    sides = [(f, torch.optim.SGD(own.parameters(), 0.05)) for f, own in ((compiled(model), model), (twin, twin))]
    for batch in (4, 6, 7, 3):
        x, labels = torch.randn(batch, 3, 8, 8), torch.randint(4, (batch,))
        for f, optimizer in sides:
            optimizer.zero_grad()
            nn.functional.cross_entropy(f(x), labels).backward()
            optimizer.step()
        agree(model.state_dict(), twin.state_dict())
    assert [f.cache_info().traces for f in programs] == [1] * 4  # both passes, at fixed sizes and then at any
    ops = {node.op_type for f in programs for node in f._latest.graph.nodes()}
    assert {"attention", "attention_backward", "conv"} <= ops
    with torch.no_grad():
        agree(sides[0][0].eval()(x), twin.eval()(x))


def test_a_weight_that_changes_behind_pytorchs_back_is_never_stale(torch, compiled, agree):
    layer, x = torch.nn.Linear(512, 512), torch.randn(64, 512)
    f = compiled(layer)
    with torch.no_grad():
        for change in (lambda w: w.mul_(2), lambda w: w.data.add_(0.01), lambda w: w.detach().numpy().fill(0.001)):
            f(x), f(x), change(layer.weight)
            agree(f(x), layer(x))


def test_tensors_cross_in_their_own_memory_whatever_their_strides(torch, compiled, agree):
    from treadle.importers.torch.crossing import borrowed

    base = torch.randn(6, 8, 10)
    views = [
        base.permute(2, 0, 1),
        base[1:, ::2, 3:9],
        base[:, :1].expand(6, 5, 10),
        base.unfold(2, 3, 2),
        base[2, :, 4],
    ]
    views += [
        base.diagonal(),
        base[:0],
        base[1, 2, 3],
        base.bfloat16().mT,
        (base > 0)[::2],
        base.as_strided((3, 4), (7, 5)),
    ]
    for x in views:
        torch.compiler.reset()
        array, _ = borrowed(x)
        assert array._node.data.block.address == x.data_ptr()
        found, wanted = compiled(lambda x: x * 2)(x), x * 2
        agree(found, wanted)
        assert found.stride() == wanted.stride() or not x.numel()


def test_results_share_memory_just_where_they_would_in_pytorch(torch, compiled, agree):
    def f(x):
        y = x + 1
        return x.clone(), y, y.clone(), y.T, x[1], torch.ones(3)

    x = torch.randn(3, 4)
    found, wanted = compiled(f)(x.clone()), f(x.clone())
    for results in (found, wanted):
        for number, result in enumerate(results):
            result.add_(2**number)
    agree(found, wanted)
    agree(compiled(f)(x), f(x))


def test_mutated_inputs_are_written_back(torch, compiled, agree):
    def f(x, counts):
        x[1:].mul_(2)
        counts += 1
        return x.sum()

    ours, theirs = ([torch.arange(5.0), torch.zeros((), dtype=torch.int64)] for _ in range(2))
    g = compiled(f)
    agree([g(*ours), g(*ours), *ours], [f(*theirs), f(*theirs), *theirs])


def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(torch, compiled):
    f, x = (
        compiled(lambda x: [torch.nn.functional.dropout(x, 0.25) for _ in range(2)]),
        torch.ones(10_000, requires_grad=True),
    )
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(f(x))
    (first, second), later = draws[0], f(x)[0]
    first.sum().backward()
    assert (
        torch.equal(first, x.grad)
        and torch.equal(first, draws[1][0])
        and abs((first == 0).float().mean() - 0.25) < 0.02
    )
    assert not any(torch.equal(first, other) for other in (second, draws[2][0], later))


def test_sizes_and_numbers_that_change_compile_nothing_more(torch, compiled, agree):
    def f(x, n, scale):
        return (x.reshape(-1)[: x.shape[0] * 2] * scale).sum() + n, x.shape[0] + n

    g = compiled(f, dynamic=True)
    modules = []
    for rows, n, scale in ((40, 3, 0.5), (50, 4, 0.25), (41, 9, 2.0)):
        x = torch.randn(rows, 7)
        agree(g(x, n, scale), f(x, n, scale))
        modules.append(compiled_modules())
    assert modules[0] == modules[-1]


def test_an_op_that_is_lacking_runs_in_pytorch_with_one_warning(torch, compiled, agree):
    @torch.library.custom_op("treadle_tests::halves", mutates_args=())
    def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return x / 2, x.T.contiguous() / 2

    halves.register_fake(lambda x: (torch.empty_like(x), x.new_empty(x.shape[::-1])))

    def f(x):
        a, b = halves(x.exp().T.contiguous())
        return halves(a @ b)[1] + x[0, 0]

    x = torch.randn(3, 4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = compiled(f)(x)
    agree(found, f(x))
    (warning,) = (str(each.message) for each in caught if "Treadle" in str(each.message))
    assert "treadle_tests.halves" in warning


def test_operands_that_a_rule_refuses_go_to_pytorch_too(torch, compiled, agree, monkeypatch):
    from treadle.importers.common import Unsupported
    from treadle.importers.torch.rules import RULES

    def refuse(x):
        raise Unsupported("such operands")

    monkeypatch.setitem(RULES, "tanh", RULES["tanh"]._replace(function=refuse))
    x = torch.randn(5)
    with pytest.warns(UserWarning, match="aten.tanh.default with such operands"):
        agree(compiled(lambda x: (x + 1).tanh() * 2)(x), (x + 1).tanh() * 2)


def test_a_bad_index_raises_and_the_function_goes_on(torch, compiled, agree):
    layer = torch.nn.Embedding(5, 3)
    f = compiled(layer)
    with pytest.raises(IndexError, match="5 is out of range"):
        f(torch.tensor([1, 5]))
    agree(f(torch.tensor([1, 4])), layer(torch.tensor([1, 4])))


def test_options_go_to_jit(torch, compiled, programs):
    compiled(lambda x: x @ x, options={"profiling": True})(torch.randn(9, 9))
    assert programs[0].get_profile()["profiler"]
    with pytest.raises(Exception, match="takes the options"):
        compiled(lambda x: x + 1, options={"speed": 11})(torch.ones(2))


def test_saved_images_keep_their_channels_last_unless_they_are_seen(torch, compiled, agree):
    first, second = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 8, 3)

    def f(x):
        shown = first(x).tanh()
        return shown, second(second(shown).tanh())

    x, saved = torch.randn(2, 3, 12, 12, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = compiled(f)(x)
    assert [y.stride(1) for y in saved if y.shape == (2, 8, 8, 8)] == [1]
    assert all(y.is_contiguous() for y in found)
    agree(*(torch.autograd.grad(y[1].sum(), [x, first.weight, second.weight]) for y in (found, f(x))))


def test_it_takes_as_many_threads_as_pytorch_may(torch, compiled, monkeypatch):
    counts, f = [], compiled(lambda x: x + 1)
    monkeypatch.delenv("TREADLE_NUM_THREADS", raising=False)
    monkeypatch.setattr("treadle.set_num_threads", counts.append)
    for count in (5, 5, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        f(torch.ones(2))
    assert counts == [5, 3]


@pytest.mark.filterwarnings("error:Treadle lacks")
@pytest.mark.parametrize("owner", ["aten", "transformers"])
def test_the_products_of_a_mixture_of_experts_are_compiled(torch, compiled, owner):
    if owner == "transformers":
        pytest.importorskip("transformers.integrations.moe")
    op = torch.ops.aten._grouped_mm if owner == "aten" else torch.ops.transformers.grouped_mm_fallback
    dtype, f = torch.bfloat16 if owner == "aten" else torch.float32, compiled(lambda *operands: op(*operands))
    for ends in ([8, 8, 24], [16, 24, 32]):
        shapes = (ends[-1], 16), (3, 16, 8), (ends[-1], 8)
        x, weights, grad = (torch.randint(-3, 4, shape, dtype=dtype, requires_grad=True) for shape in shapes)
        results = [g(x, weights, torch.tensor(ends, dtype=torch.int32)) for g in (f, op)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, [x, weights], grad)] for y in results))


@pytest.mark.filterwarnings("error:Treadle lacks")
def test_an_optimisers_step_compiles_whole(torch, agree):
    weights = [torch.linspace(-1, 1, 5, requires_grad=True) for _ in range(2)]
    ours, theirs = (torch.optim.AdamW([weight], 0.1) for weight in weights)
    step = torch.compile(ours.step, backend="treadle")
    for _ in range(3):
        weights[0].grad = weights[1].grad = torch.randn(5)
        step(), theirs.step()
        agree(*weights)
