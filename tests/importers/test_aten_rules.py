"""The rules for ATen ops, against eager PyTorch."""

import itertools
import math
import warnings
from collections import Counter
from functools import cache

import numpy as np
import pytest

import treadle as td
from tests.support.aten_samples import as_array, assert_same, compared, op_infos, outcomes, traced
from tests.support.helpers import reference

pytestmark = pytest.mark.peer

#: For each trial, the samples of an op that are taken, and one in how many ops.
SHARES = {"float32": (1, 1), "int64": (1, 2), "backward": (1, 2), "derivative": (1, 3)}
SHARES |= dict.fromkeys(("bool", "float16", "float64", "complex64"), (1, 8))
#: The Core ATen ops that no graph has by the time that it is translated.
UNREACHABLE = {
    "aten._native_batch_norm_legit.default": "it becomes _native_batch_norm_legit_functional",
    "aten.resize_.default": "it becomes resize",
    "aten.atan2.out": "it becomes atan2.default",
}


@pytest.fixture(autouse=True)
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@cache
def sampled(trial):
    count, step = SHARES[trial]
    names = list(op_infos())[list(SHARES).index(trial) % step :: step]
    return [(name, outcome) for name in names for outcome in outcomes(name, trial, count)]


def assert_right(function, *tensors, trial="float32", **options):
    outcome = compared(function, tensors, trial, **options)
    assert outcome.kind == "right", outcome.detail


@pytest.mark.parametrize("trial", SHARES)
def test_the_samples_of_op_db_agree(trial):
    assert [(name, outcome.detail) for name, outcome in sampled(trial) if outcome.kind == "wrong"] == []
    assert Counter(outcome.kind for _, outcome in sampled(trial))["right"] > 0.75 * len(sampled(trial))


@pytest.mark.parametrize("name", "scaled_dot_product_attention linear rms_norm ctc_loss avg_pool1d".split())
def test_the_composite_ops_that_stay_whole_agree(name):
    found = list(outcomes(f"nn.functional.{name}", "whole", 8))
    assert [outcome.detail for outcome in found if outcome.kind != "right"] == []


def calls_by_overload(torch):
    """Arguments for the Core ATen ops that the samples of `op_db` need not reach."""
    x, image, volume = torch.randn(3, 4), torch.randn(2, 4, 5, 6), torch.randn(1, 2, 3, 4, 5)
    n, ids, channels = torch.arange(-5, 7).view(3, 4), torch.tensor([[2, 0, 1, 2]]), torch.rand(4)
    stats, pooled = torch.rand(2, 5, 1), image[..., :2, :3]
    calls = {f"{name}.Scalar": (n, 3) for name in "add sub mul div remainder fmod eq ne lt le gt ge fill".split()}
    calls |= {f"bitwise_{name}.Scalar": (n, 5) for name in ("and", "or", "xor")}
    calls |= {f"{name}.default": (x,) for name in "alias any mean prod sym_numel sym_storage_offset".split()}
    return calls | {
        "bitwise_xor.Tensor": (n, ids),
        "col2im.default": (image[:, 0, :4], [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]),
        "copy.default": (n, x[0]),
        "embedding.default": (x, ids),
        "sym_size.int": (x, -1),
        "sym_stride.int": (x, 0),
        "sym_is_contiguous.default": (x,),
        "div.Scalar_mode": (n, -2, {"rounding_mode": "trunc"}),
        "pow.Scalar": (2, n),
        "pow.Tensor_Scalar": (x, 3),
        "clamp.default": (n, -0.5, 3),
        "any.dims": (n, []),
        "any.dim": (n, -1, True),
        "prod.dim_int": (x, 1),
        "mean.dim": (x, [0]),
        "var.dim": (x, [1], False, True),
        "squeeze.dim": (ids, 0),
        "squeeze.dims": (ids, [0, 1]),
        "sort.default": (x, 0, True),
        "scatter.value": (x, 0, ids, 2),
        "scatter.src": (x, 0, ids, -x),
        "arange.start_step": (0.5, 3, 0.25),
        "rand.default": ([2, 3],),
        "randperm.default": (5,),
        "_local_scalar_dense.default": (x[0, 0],),
        "native_dropout.default": (x, 0.5, True),
        "avg_pool1d.default": (image[0], [3], [2], [1], True, False),
        "adaptive_avg_pool1d.default": (image[0], [4]),
        "_adaptive_avg_pool2d.default": (image, [2, 4]),
        "_adaptive_avg_pool3d.default": (volume, [2, 3, 2]),
        "_adaptive_avg_pool2d_backward.default": (pooled, image),
        "avg_pool2d_backward.default": (pooled, image, [2], [2], [0], False, True, None),
        "max_pool2d_with_indices_backward.default": (
            *(pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False),
            torch.ops.aten.max_pool2d_with_indices(image, [2])[1],
        ),
        "upsample_nearest2d.vec": (image, None, [1.5, 2.0]),
        "upsample_bilinear2d.vec": (image, [7, 3], True, None),
        "reflection_pad1d.default": (x, [2, -1]),
        "reflection_pad2d.default": (image, [1, 2, -1, 3]),
        "reflection_pad3d.default": (volume, [1, 2, 0, 1, 2, 1]),
        "replication_pad2d.default": (image, [7, -2, 0, 3]),
        "replication_pad3d.default": (volume, [1, 2, 0, 1, 2, 1]),
        "embedding_dense_backward.default": (torch.randn(1, 4, 3), ids, 5, 1, True),
        "_embedding_bag.default": (x, ids[0], torch.tensor([0, 1, 1]), False, 2),
        "_cdist_forward.default": (x, -x, 3.0, None),
        "convolution_backward.default": (
            *(image, image, torch.randn(4, 2, 3, 3), [4], [1], [1], [1], False, [0], 2, [True] * 3),
        ),
        "native_layer_norm_backward.default": (
            *(image[:, 0], -image[:, 1], [6], stats, stats + 1, torch.rand(6), torch.rand(6), [True] * 3),
        ),
        "native_group_norm_backward.default": (
            *(image, image.sin(), torch.rand(2, 2), torch.rand(2, 2), channels, 2, 4, 30, 2, [True] * 3),
        ),
        "_native_batch_norm_legit.no_stats": (image, channels, None, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training.default": (image, None, channels, channels, channels, 0.1, 1e-5),
    }


def one_step(torch, op, *args, **kwargs):
    """The result of an op's own rule, with no tracing that could replace the op, and PyTorch's."""
    from treadle.importers.torch.translation import translated

    graph, tensors, expected = torch.fx.Graph(), {}, op(*args, **kwargs)

    def placeholder(tensor):
        node = graph.placeholder(f"x{len(tensors)}")
        node.meta["val"] = tensors[node] = tensor
        return node

    call = graph.call_function(op, *torch.utils._pytree.tree_map_only(torch.Tensor, placeholder, (args, kwargs)))
    call.meta["val"] = expected
    with reference():
        (actual,) = translated(list(tensors), [call], [call])(*map(as_array, tensors.values()))
    return actual, expected


def overload(torch, name):
    packet, _, own = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), own or "default")


def test_every_core_op_has_a_rule_that_a_sample_reaches(torch):
    from treadle.importers.torch.rules import RULES
    from treadle.importers.torch.translation import rule_key

    reached = {op for trial in SHARES for _, outcome in sampled(trial) for op in outcome.ops}
    for name, args in calls_by_overload(torch).items():
        op, has_options = overload(torch, name), isinstance(args[-1], dict)
        results = one_step(torch, op, *args[: len(args) - has_options], **(args[-1] if has_options else {}))
        for pair in zip(*(x if isinstance(x, list | tuple) else [x] for x in results), strict=True):
            assert_same(*pair, not RULES[rule_key(op)].is_random)
        reached.add(str(op))
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("aten::"))
    ops = (overload(torch, f"{x.name[6:]}.{x.overload_name}") for x in schemas if not x.name.startswith("aten::__"))
    core = {str(op): op for op in ops if torch.Tag.core in op.tags}
    assert len(core) > 180
    assert {name for name, op in core.items() if rule_key(op) is None} == UNREACHABLE.keys()
    assert core.keys() - reached == UNREACHABLE.keys()


FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.0, 7.0, 1e-20, -1e20, math.inf, -math.inf, math.nan]
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor isinf isnan log log10 log1p log2
logical_not neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc elu hardtanh leaky_relu signbit"""
BINARY = """add.Tensor sub.Tensor mul.Tensor div.Tensor remainder.Tensor fmod.Tensor pow.Tensor_Tensor atan2 maximum
minimum eq.Tensor ne.Tensor lt.Tensor ge.Tensor logical_and logical_xor clamp.Tensor fmax
floor_divide"""


def assert_exact(torch, name, *args, **kwargs):
    """Each value is compared on its own scale."""
    results = one_step(torch, overload(torch, name), *args, **kwargs)
    for actual, expected in zip(*(x if isinstance(x, list | tuple) else [x] for x in results), strict=True):
        assert_same(actual, expected)
        np.testing.assert_allclose(np.asarray(actual), expected.numpy(), rtol=2e-6, atol=1e-37, err_msg=name)


@pytest.mark.parametrize("name", [*UNARY.split(), *BINARY.split()])
def test_nan_infinity_and_zeros(torch, name):
    x = torch.tensor(FLOATS, dtype=torch.float64)
    assert_exact(torch, name, *([x] if name in UNARY.split() else [x[:, None], x]))


@pytest.mark.parametrize(
    "name", "max.dim min.dim argmax argmin amax amin cummax cummin sort _softmax _log_softmax cumsum median.dim".split()
)
def test_reductions_of_nan_and_infinity(torch, name):
    rows = torch.tensor(list(itertools.permutations([1.0, math.nan, math.inf, -math.inf, -2.0], 3)))
    if name.endswith("softmax"):  # which has NaN only where +inf was, and not in the whole row
        rows = rows[(rows != math.inf).all(1)]
    assert_exact(torch, name, rows, [1] if name in ("amax", "amin") else 1, *[False] * name.endswith("softmax"))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_integer_arithmetic(torch, dtype):
    x = torch.tensor([-128, -7, -2, -1, 1, 2, 3, 7, 9, 100]).to(getattr(torch, dtype))
    for name in ("remainder", "fmod", "mul", "sub", "bitwise_left_shift", "bitwise_right_shift"):
        assert_exact(torch, f"{name}.Tensor", x[:, None], x)
    for mode in (None, "trunc", "floor"):
        assert_exact(torch, "div.Tensor_mode", x[1:, None], x, rounding_mode=mode)
    assert_exact(torch, "pow.Tensor_Tensor", x[:, None], x)
    for name, number in itertools.product(("add", "mul", "eq", "lt"), (-1, 300, 2.5, True)):
        assert_exact(torch, f"{name}.Scalar", x, number)


def test_a_number_is_compared_in_the_dtype_of_the_tensor(torch):
    assert_exact(torch, "eq.Scalar", torch.tensor([0.1, 0.2], dtype=torch.float16), 0.1)


@pytest.mark.parametrize("bad", [-1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.scatter(0, i, 1.0),
        lambda x, i: x.scatter_add(0, i, x),
        lambda x, i: x.index_add(0, i, x[:1]),
        lambda x, i: x[i * 4],
    ],
)
def test_an_index_out_of_range_is_an_error(torch, function, bad):
    steps, _, _ = traced(lambda x, i: [function(x, i)], [torch.ones(3), torch.tensor([0])])
    with reference(), pytest.raises(IndexError):
        td.eval(steps(td.ones(3), td.array([bad], td.int64)))


@pytest.mark.parametrize(
    "function",
    [
        lambda torch, n: 6 // n,
        lambda torch, n: torch._assert_async(n[0], "It is zero.") or n,
        lambda torch, n: torch.linalg.inv(n[None].float()),
        lambda torch, n: torch.linalg.cholesky(n[None].float() - 0.5),
        lambda torch, n: n.masked_scatter(n == 0, n[:0]),
    ],
)
def test_checks_survive_jit(torch, function):
    steps, _, _ = traced(lambda n: [function(torch, n)], [torch.tensor([1])])
    with reference():
        program = td.jit(lambda n: steps(n))
        td.eval(program(td.array([1], td.int64)))
        with pytest.raises(td.CheckError):
            td.eval(program(td.array([0], td.int64)))


def test_masks_assign_under_jit(torch):
    x, mask = torch.randn(2, 3, 4), torch.tensor([True, False, True])
    for values, accumulate in itertools.product((torch.ones(()), torch.randn(4), torch.randn(2, 2, 4)), (False, True)):

        def function(*given, accumulate=accumulate):
            return [torch.ops.aten.index_put(given[0], [None, given[1]], given[2], accumulate)]

        steps, _, _ = traced(function, [x, mask, values])
        with reference():
            assert_same(td.jit(steps.__call__)(*map(as_array, (x, mask, values)))[0], function(x, mask, values)[0])


def test_as_strided_follows_the_operands_memory(torch):
    x = torch.randn(4, 6)
    assert_right(lambda x: x.t().as_strided((3, 2), (5, 2), 1), x)
    assert_right(lambda x: x[1:].as_strided((3, 2), (2, 1), 7), x, tracing_mode="fake")
    assert compared(lambda x: x[:, ::2].as_strided((2, 2), (2, 1)), [x]).kind == "refused"
    assert compared(lambda x: x[1:].as_strided((2, 2), (2, 1), 0), [x], tracing_mode="fake").kind == "refused"


def test_draws_have_their_distributions(torch):
    def draws(x):
        return [
            *(torch.rand_like(x), torch.randn_like(x), x.clone().uniform_(2, 4), x.clone().normal_(3, 2)),
            *(torch.bernoulli(x), torch.randint(2, 5, x.shape), x.clone().exponential_(2), torch.dropout(x, 0.5, True)),
            torch.multinomial(torch.arange(3.0), len(x), True),
        ]

    x = torch.full((20_000,), 0.25)
    steps, constants, _ = traced(draws, [x])
    with reference():
        first, second = (steps(as_array(x), *constants, key=td.random.key(0)) for _ in range(2))
        for actual, again, expected in zip(first, second, draws(x), strict=True):
            assert td.array_equal(actual, again)
            actual, expected = np.asarray(actual), expected.numpy()
            assert [actual.mean(), actual.std()] == pytest.approx(
                [expected.mean(), expected.std()], abs=float(expected.std()) / 15
            )


def exported(torch, function, *tensors, **options):
    module = function if isinstance(function, torch.nn.Module) else type("Model", (torch.nn.Module,), {})()
    if module is not function:
        module.forward = function
    with warnings.catch_warnings(action="ignore"):
        return td.from_torch(module, tensors, **options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True, "proj_size": 2}),
        ("GRU", {"num_layers": 2, "bias": False}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
    ],
)
def test_recurrent_layers_stay_whole(torch, kind, options):
    layer, x = getattr(torch.nn, kind)(3, 4, **options), torch.randn(5, 2, 3)
    with warnings.catch_warnings(action="ignore"), reference():
        expected = torch.utils._pytree.tree_leaves(layer(x))
        for pair in zip(td.tree.leaves(exported(torch, layer, x)(as_array(x))), expected, strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("bias", [True, False])
def test_the_backward_op_of_an_lstm(torch, bias):
    layer = torch.nn.LSTM(3, 4, bias=bias, bidirectional=True, batch_first=True)
    names = [name for name, _ in layer.named_parameters()]

    def function(x, *weights):
        return torch.func.functional_call(layer, dict(zip(names, weights)), x)

    outcome = compared(function, [torch.randn(2, 5, 3, requires_grad=True), *layer.parameters()], "backward")
    assert outcome.kind == "right", outcome.detail
    assert "aten.mkldnn_rnn_layer_backward.default" in outcome.ops


def test_rms_norm_and_its_backward_op(torch):
    from treadle.importers.torch.rules import RULES

    x, weight, grad = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, requires_grad=True), torch.randn(2, 3, 4)
    expected = torch.rms_norm(x, [4], weight)
    with reference():
        assert_same(RULES["rms_norm"].function(as_array(x), [4], as_array(weight)), expected)
        scale = RULES["_fused_rms_norm"].function(as_array(x), [4], None, None)[1]
        rest = [4], scale, as_array(weight), [True, True]
        actual = RULES["_fused_rms_norm_backward"].function(as_array(grad), as_array(x), *rest)
        for pair in zip(actual, torch.autograd.grad(expected, (x, weight), grad), strict=True):
            assert_same(*pair)


def test_the_backward_op_of_weight_norm(torch):
    v, gain = torch.randn(3, 2, 4, requires_grad=True), torch.randn(3, 1, 1, requires_grad=True)
    assert_right(lambda v, gain: torch._weight_norm(v, gain, 0), v, gain, trial="backward")


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_transformer_layers(torch, norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 6, norm_first=norm_first).requires_grad_(False)
    for weight in layer.parameters():
        weight.normal_()
    x, attention = torch.randn(2, 3, 8), [8, 2, *layer.self_attn.parameters()]
    rest = [weight for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for weight in part.parameters()]
    for mask, kind in ((None, None), (torch.ones(3, 3).triu(1).bool(), 0), (torch.eye(2, 3).bool(), 1)):
        op = overload(torch, "_transformer_encoder_layer_fwd")
        assert_same(*one_step(torch, op, x, *attention, norm_first, norm_first, 1e-5, *rest, mask, kind))
        op = overload(torch, "_native_multi_head_attention")
        for pair in zip(*one_step(torch, op, x, -x, x * x, *attention, mask, True, norm_first, kind)):
            assert_same(*pair)


def test_a_while_loop(torch):
    def function(n, x):
        return torch._higher_order_ops.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (n * 0, x + 1))[1]

    with reference():
        model = exported(torch, function, torch.tensor(2), torch.ones(2))
        assert model(td.array(3, td.int64), td.array([2.0, 3.0])).tolist() == [24, 108]


def test_a_size_that_depends_on_values_is_checked(torch):
    def function(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] <= 2)
        return kept * kept.shape[0]

    with reference():
        model = exported(torch, function, torch.tensor([1.0, -1, 2]))
        assert model(td.array([-1.0, 5, 0])).tolist() == [5]
        with pytest.raises(td.CheckError):
            model(td.ones(3))


DYNAMIC = {
    "reductions": lambda torch, x: [x.var(-1), x.mean(), x.max(-1)[0], x.cumsum(-1), x.sort()[0], x.norm(dim=-1)],
    "sizes": lambda torch, x: [x / x.shape[-1], x * (x.shape[-1] / 3), torch.arange(x.shape[-1]), x.new_ones(x.shape)],
    "views": lambda torch, x: [
        x.flip(-1)[..., 1:],
        torch.cat([x, x], -1),
        x.repeat(1, 1, 2),
        x.unfold(-1, 2, 1),
        x.triu(),
    ],
    "indices": lambda torch, x: [x.gather(-1, i := x.argsort()), x.scatter_add(-1, i, x), x.index_select(-1, i[0, 0])],
    "padding": lambda torch, x: [
        torch.nn.functional.pad(x, (2, -1), mode) for mode in ("constant", "reflect", "replicate")
    ],
    "resizing": lambda torch, x: [
        torch.nn.functional.interpolate(x, scale_factor=1.5, mode="linear"),
        torch.nn.functional.interpolate(x, scale_factor=2.0, recompute_scale_factor=True),
        torch.nn.functional.interpolate(x, 4),
    ],
    "layers": lambda torch, x: [torch.group_norm(x, 2), torch.avg_pool1d(x, 2), torch.max_pool2d(x, 2), x.softmax(-1)],
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_rules_leave_a_dynamic_size_open(torch, name):
    def function(x):
        return DYNAMIC[name](torch, x)

    with reference():
        model = exported(torch, function, torch.randn(2, 4, 9), dynamic_shapes=[{2: torch.export.Dim.DYNAMIC}])
        program = td.jit(lambda x: model(x), dynamic={0: (2,)})
        for x in (torch.randn(2, 4, 9), torch.randn(2, 4, 14)):
            for pair in zip(program(as_array(x)), function(x), strict=True):
                assert_same(*pair)
    assert program.cache_info().traces == 1
