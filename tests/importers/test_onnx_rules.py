"""The rules for ONNX's ops, against the `onnx` package's node cases and against ONNX Runtime."""

import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

import treadle as td
from tests.support import onnx_cases
from tests.support.helpers import close, compiled_modules, normal, reference, same
from treadle.importers.common import Unsupported


def parsed(text, opset=21, functions="", **initializers):
    """A model, from a graph in ONNX's text form that lacks only its name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in initializers.items())
    return model


def single(node, shape, opset=21, **initializers):
    """A model from `x` to the results of some nodes, which are the names that begin with `y`."""
    model = parsed(f"(float[{shape}] x) => () {{ {node} }}", opset, **initializers)
    model.graph.output.extend(onnx.ValueInfoProto(name=y) for n in model.graph.node for y in n.output if y[:1] == "y")
    return model


def expected(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: np.asarray(value) for x, value in zip(session.get_inputs(), inputs)})


def agree(results, wanted):
    for actual, y in zip(results if isinstance(results, tuple) else [results], wanted, strict=True):
        assert actual.dtype == y.dtype
        (close if y.dtype.kind == "f" else same)(actual, y)


def slope_agrees(model, x, *others):
    """The gradient of the first result along one direction, with ONNX Runtime's difference quotient."""
    module, direction, step = td.from_onnx(model), normal(*x.shape, seed=1), 1e-3
    ahead, behind = (expected(model, x + sign * step * direction, *others)[0] for sign in (1, -1))
    weights = normal(*ahead.shape, seed=2)
    gradient = td.grad(lambda x: (td.tree.leaves(module(x, *others))[0] * weights).sum())
    terms = (ahead - behind) * weights / (2 * step)
    assert abs((gradient(x).numpy() * direction).sum() - terms.sum()) <= 0.01 * np.linalg.norm(terms)
    return gradient


# The node cases.


@pytest.mark.slow
def test_node_cases_are_right_or_refused():
    cases = onnx_cases.all_cases()
    outcomes = {name: onnx_cases.outcome(case) for name, case in cases.items()}
    assert {name: why for name, (result, why) in outcomes.items() if result == "wrong"} == {}
    counts = Counter((onnx_cases.is_plain(cases[name]), result) for name, (result, _) in outcomes.items())
    assert counts[True, "right"] >= 1971 and counts[False, "right"] >= 29


@pytest.mark.parametrize("mode", ["jit", "dynamic"])
@pytest.mark.parametrize(
    "name",
    """affine_grid_2d argmax_keepdims_example_select_last_index attention_3d_gqa_causal attention_4d_softcap
    attention_4d_with_past_and_present batchnorm_example_training_mode bitshift_right_uint8 col2im_pads
    convinteger_with_padding cumsum_1d_reverse_exclusive deform_conv_with_mask_bias dequantizelinear_blocked
    dynamicquantizelinear einsum_batch_matmul gathernd_example_int32_batch_dim1 gridsample_bicubic if
    layer_normalization_3d_axis1_epsilon_expanded maxpool_with_argmax_2d_precomputed_strides mod_mixed_sign_float32
    onehot_negative_indices qlinearconv resize_downsample_scales_cubic_antialias reversesequence_time
    rotary_embedding_interleaved scan9_sum scatternd_max sce_mean_weight_ii split_to_sequence_1 top_k_smallest
    triu_neg""".split(),
)
def test_node_case_compiled(name, mode):
    onnx_cases.check(onnx_cases.all_cases()[f"test_{name}"], mode)


# Forms that the node cases lack. Each has one trace for every `N` and `L`, and a gradient.


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def recurrent(op, gates, attributes, rest=""):
    ways = 2 if "bidirectional" in attributes else 1
    weights = {"w": normal(ways, 4 * gates, 3), "r": normal(ways, 4 * gates, 4) / 2, "b": normal(ways, 8 * gates)}
    node = f"y, yh{', yc' * (op == 'LSTM')} = {op}<hidden_size=4, {attributes}>(x, w, r, b{rest})"
    extras = {"n": np.array([3, 5], np.int32), "h": normal(ways, 2, 4), "p": normal(ways, 12)}
    return single(node, "L,2,3", **weights, **{k: x for k, x in extras.items() if k in rest})


def resize(attributes, *scales):
    return single(f'y = Resize<{attributes}>(x, "", s)', "N,2,L,6", s=floats(*scales))


IMAGE, FILTERS = "N,4,L,7", {"w": normal(4, 2, 3, 2), "b": normal(4)}
NORM = {"s": normal(8), "b": normal(8, seed=1)}
FORMS = {
    **{
        f"{op} {padding}": single(f"y = {op}<group=2, strides=[2,2], {padding}>(x, w, b)", IMAGE, **FILTERS)
        for op in ("Conv", "ConvTranspose")
        for padding in ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"', 'auto_pad="VALID"', "pads=[0,1,2,0]")
    },
    **{
        f"{op} {padding}": single(f"{y} = {op}<kernel_shape=[3,2], strides=[2,2], {padding}>(x)", IMAGE)
        for op, y in (("MaxPool", "y, yi"), ("AveragePool", "y"), ("LpPool", "y"))
        for padding in ('auto_pad="SAME_LOWER"', "pads=[0,1,2,0], ceil_mode=1", "pads=[1,0,1,0], dilations=[2,1]")
    },
    "AveragePool with its padding": single(
        "y = AveragePool<kernel_shape=[3,3], strides=[3,3], pads=[1,1,0,0], ceil_mode=1, count_include_pad=1>(x)", IMAGE
    ),
    "AveragePool that cannot pass its padding": single(
        "y = AveragePool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)",
        IMAGE,
    ),
    "LSTM": recurrent("LSTM", 4, 'direction="bidirectional", clip=2.0', ", n, h, h, p"),
    "LSTM coupled": recurrent("LSTM", 4, "input_forget=1"),
    "GRU": recurrent("GRU", 3, 'direction="reverse", linear_before_reset=1', ", n, h"),
    "GRU activations": recurrent(
        "GRU", 3, 'activations=["HardSigmoid", "LeakyRelu"], activation_alpha=[0.3, 0.1], activation_beta=[0.4]'
    ),
    "RNN": recurrent("RNN", 1, 'direction="bidirectional", activations=["Tanh", "Softsign"]', ", n"),
    "Resize nearest": resize('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 1, 1, 2, 3),
    "Resize linear": resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', 1, 1, 2, 2),
    "Resize cubic": resize('mode="cubic", coordinate_transformation_mode="align_corners"', 1, 1, 2, 2),
    "Resize by fractions": resize('mode="linear"', 1, 1, 1.5, 0.75),
    "Pad": single('y = Pad<mode="reflect">(x, p)', "N,L", p=ints(0, 2, 0, -1)),
    "Slice backwards": single("y = Slice(x, s, e, a, d)", "N,L", s=ints(-2), e=ints(-(2**63)), a=ints(1), d=ints(-2)),
    "Split": single("y, y2 = Split<axis=1, num_outputs=2>(x)", "N,L"),
    "Flatten and Tile": single("f = Flatten<axis=2>(x) y = Tile(f, r)", "N,L,3", r=ints(2, 2)),
    "Reshape with -1": single("y = Reshape(x, s)", "N,L,3", s=ints(0, -1, 2)),
    "TopK": single("y, yi = TopK<largest=0>(x, k)", "N,L", k=ints(3)),
    "LogSoftmax": single("y = LogSoftmax(x)", "N,L"),
    "Log of a sum of Exp": single("e = Exp(x) s = ReduceSum<keepdims=0>(e, a) y = Log(s)", "N,L", a=ints(1)),
    "ReduceMax": single("y = ReduceMax<axes=[1]>(x)", "N,L", opset=13),
    "LayerNormalization": single("y, ym, yd = LayerNormalization(x, s, b)", "N,L,8", **NORM),
    "InstanceNormalization": single("y = InstanceNormalization(x, s, b)", "N,8,L", **NORM),
    "BatchNormalization": single("y = BatchNormalization(x, s, b, b, v)", "N,8,L", **NORM, v=abs(normal(8))),
    "GroupNormalization": single("y = GroupNormalization<num_groups=2>(x, s, b)", "N,8,L", **NORM),
    "Attention": single("y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(x, x, x)", "N,L,8", opset=23),
    "arithmetic on sizes": single(
        """s = Shape(x) n = Gather(s, zero) l = Gather(s, one) total = ReduceProd(s) flat = Reshape(x, total)
        half = Div(total, two) most = Max(half, two) start = Slice(flat, first, most) mean = ReduceMean(start)
        places = Range(zero, l, one) real = CastLike(places, x) count = Cast<to=1>(n) moved = Add(real, count)
        a, b = Split<num_outputs=2>(s) turned = Concat<axis=0>(b, a) is_open = Equal(turned, minus)
        shape = Where(is_open, two, turned) wide = Expand(mean, shape) back = Transpose(wide) y = Mul(back, moved)
        ysize = Cast<to=6>(s)""",
        "N,L",
        zero=np.int64(0),
        one=np.int64(1),
        first=ints(0),
        two=ints(2),
        minus=ints(-1),
    ),
    "Range of floats": single(
        "s = Shape<start=1>(x) n = Squeeze(s) end = Cast<to=1>(n) r = Range(one, end, one) c = Pad(r, p) y = Mul(x, c)",
        "N,L",
        one=np.float32(1),
        p=ints(1, 0),
    ),
    "old Softmax": single("y = Softmax(x)", "N,L,3", opset=11),
    "old attributes": single(
        "c = Clip<min=-1.0, max=1.0>(x) u = Unsqueeze<axes=[0]>(c) p = Pad<pads=[0,0,1,0,0,2]>(u) "
        "s = Slice<starts=[1], ends=[4], axes=[2]>(p) y = ReduceSum<axes=[0]>(s)",
        "N,L",
        opset=9,
    ),
    "FusedMatMul": single(
        "y = com.microsoft.FusedMatMul<alpha=0.5, transB=1, transBatchA=1>(x, w)", "N,L,8", w=normal(1, 5, 8)
    ),
    "BiasGelu": single("y = com.microsoft.BiasGelu(x, b)", "N,L,8", b=normal(8)),
    "FastGelu": single("y = com.microsoft.FastGelu(x, b)", "N,L,8", b=normal(8)),
    "QuickGelu": single("y = com.microsoft.QuickGelu(x)", "N,L,8"),
    "SkipLayerNormalization": single(
        'k = Sin(x) y, "", "", ysum = com.microsoft.SkipLayerNormalization(x, k, s, b, s)', "N,L,8", **NORM
    ),
    "SkipSimplifiedLayerNormalization": single(
        "k = Sin(x) y = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>(x, k, s, b)", "N,L,8", **NORM
    ),
    "MatMulNBits": single(
        "y = com.microsoft.MatMulNBits<K=40, N=5, bits=4, block_size=16>(x, w, s, z)",
        "N,L,40",
        w=np.random.default_rng(0).integers(256, size=(5, 3, 8), dtype=np.uint8),
        s=normal(15),
        z=np.arange(0, 250, 25, dtype=np.uint8),
    ),
}


def input_for(model, **sizes):
    return normal(*(sizes.get(x.dim_param, x.dim_value) for x in model.graph.input[0].type.tensor_type.shape.dim))


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    model = FORMS[name]
    with reference():
        function = td.jit(td.from_onnx(model), dynamic=True)
        for x in (input_for(model, N=3, L=10), input_for(model, N=5, L=16)):
            agree(function(x), expected(model, x))
        assert function.cache_info().traces == 1
        slope_agrees(model, input_for(model, N=2, L=8))


def test_group_norm_of_opset_18_has_a_scale_for_each_group():
    x, s, b = normal(2, 4, 3), floats(2, 3), floats(1, -1)
    old = single("y = GroupNormalization<num_groups=2>(x, s, b)", "2,4,3", opset=18, s=s, b=b)
    new = single("y = GroupNormalization<num_groups=2>(x, s, b)", "2,4,3", s=s.repeat(2), b=b.repeat(2))
    agree(td.from_onnx(old)(x), expected(new, x))


@pytest.mark.parametrize("channels", [4, 28, 64])
def test_integer_convolutions_are_exact(channels):
    generator = np.random.default_rng(0)
    x, w = (generator.integers(200, 256, shape, np.uint8) for shape in ((1, channels, 56, 56), (32, channels, 3, 3)))
    model = parsed(
        "(uint8[1,C,56,56] x) => (int32[] y) { y = ConvInteger<pads=[1,1,1,1]>(x, w, z) }", w=w, z=np.uint8(3)
    )
    model.graph.output[0].ClearField("type")
    agree(td.jit(td.from_onnx(model))(x), expected(model, x))


def test_random_ops_draw_afresh_unless_they_have_a_seed():
    nodes = """yn = RandomNormalLike<mean=3.0, scale=2.0>(x) yu = RandomUniform<shape=[4000], low=1.0, high=5.0>()
        yb = Bernoulli(x) yd, ym = Dropout(x, half, on) yc = Multinomial<sample_size=4000>(logits)
        yseeded = RandomNormal<shape=[3], seed=1.0>()"""
    model = single(nodes, "4000", half=np.float32(0.5), on=True, logits=np.log(floats(0.2, 0.8))[None])
    td.random.seed(0)
    function, x = td.jit(td.from_onnx(model)), np.full(4000, 0.25, np.float32)
    (*first, seeded), (*second, again) = function(x), function(x)
    np.testing.assert_allclose([y.numpy().mean() for y in first], [3, 3, 0.25, 0.25, 0.5, 0.8], rtol=0.1)
    assert abs(first[0].numpy().std() - 2) < 0.1
    assert not any(np.array_equal(*pair) for pair in zip(first, second))
    same(seeded, again.numpy())


@pytest.mark.parametrize(
    ("node", "lack"),
    [
        ('y = Resize<mode="area">(x, "", x)', "Resize with mode='area'"),
        ('y = Conv<auto_pad="FULL">(x, x)', "Conv with auto_pad='FULL'"),
        ("y = MaxPool<kernel_shape=[2], tilt=1>(x)", "MaxPool with 1 inputs and the attributes"),
        ("y = Cast<to=17>(x)", "Cast with the data type FLOAT8E4M3FN"),
    ],
)
def test_unknown_attributes_are_refused_as_the_model_is_read(node, lack):
    with pytest.raises(Unsupported, match=re.escape(lack)):
        td.from_onnx(single(node, "1,1,4"))


# Control flow and functions.

STEP = "(int64 i, bool on, float[N] s) => (bool more, float[N] t"
CONTROL = {
    "If": """total = ReduceSum<keepdims=0>(x) is_high = Greater(total, limit)
        y = If(is_high) <then_branch = a () => (float[N] t) { t = Mul(x, x) },
                         else_branch = b () => (float[N] e) { e = Sin(x) }>""",
    "counted Loop": f"""y, yrows = Loop(twelve, yes, x) <body = b {STEP}, float[N] row) {{
        more = Identity(on) n = Cast<to=1>(i) u = Sin(s) t = Add(u, x) row = Mul(t, n) }}>""",
    "Loop with a condition": f"""y = Loop(twelve, yes, x) <body = b {STEP}) {{
        u = Abs(x) t = Add(s, u) total = ReduceSum<keepdims=0>(t)
        bound = Mul(limit, limit) more = Less(total, bound) }}>""",
    "Loop that grows": """y = Loop(twelve, yes, x) <body = b (int64 i, bool on, float[A] s) => (bool more, float[B] t) {
        more = Identity(on) u = Sin(s) t = Concat<axis=0>(u, x) }>""",
    "Loop over a sequence": """empty = SequenceEmpty() all = Loop(twelve, yes, empty) <body = b
        (int64 i, bool on, seq(float[N]) s) => (bool more, seq(float[N]) t) {
        more = Identity(on) n = Cast<to=1>(i) u = Mul(x, n) t = SequenceInsert(s, u) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)""",
    "Scan": """column = Unsqueeze(x, one) table = Mul(column, x) y, yrows = Scan(x, table) <num_scan_inputs=1,
        scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1],
        body = b (float[N] s, float[N] r) => (float[N] t, float[N] row) {
        u = Add(s, r) t = Sin(u) row = Mul(t, x) }>""",
}


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow(name):
    model = single(CONTROL[name], "N", twelve=np.int64(12), yes=True, limit=np.float32(3), one=ints(1))
    module, xs = td.from_onnx(model), np.array([[0.5, -1, 0.25, 0.75], [1.25, 1, -0.6, 1.5]], np.float32)
    function = td.jit(module, dynamic=True)
    for x in (*xs, normal(6)):
        wanted = expected(model, x)
        agree(function(x), wanted)
        with reference():
            agree(module(x), wanted)
    assert function.cache_info().traces == 1
    with reference():
        close(td.tree.leaves(td.vmap(module)(xs))[0], [expected(model, x)[0] for x in xs])
        gradient = slope_agrees(model, xs[1])
        slope = gradient(xs[1]).numpy()
    close(td.jit(gradient)(xs[1]), slope)


def test_scan_outputs_of_unknown_length_work_only_outside_jit():
    nodes = f"""y, yrows = Loop("", on, x) <body = b {STEP.replace("on", "was")}, float[N] row) {{
        t = Add(s, x) row = Identity(t) top = ReduceMax<keepdims=0>(t) more = Less(top, limit) }}>"""
    model = single("top0 = ReduceMax<keepdims=0>(x) on = Less(top0, limit) " + nodes, "N", limit=np.float32(5))
    module = td.from_onnx(model)
    agree(module(floats(1, 0)), expected(model, floats(1, 0)))
    assert module(floats(7, 0))[1].shape == (0, 2)
    with pytest.raises(Unsupported, match="depends on values"):
        td.jit(module)(floats(1, 0))


FUNCTIONS = """
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope, scale: float = 2.0> (x, shape) => (y) {
        a = local.Inner<alpha: float = @slope>(x) c = Constant<value_float: float = @scale>() b = Mul(a, c)
        y = Reshape(b, shape) }
    <domain: "local", opset_import: ["": 21]>
    Inner <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""


def test_local_functions_take_attributes_and_sizes():
    text = """(float[N,4] x) => (float[M] y, float[M] z) { n = Size(x) real = Cast<to=1>(n) whole = Cast<to=7>(real)
        s = Unsqueeze(whole, axes) y = local.Outer<slope=0.5, scale=3.0>(x, s) z = local.Outer(x, s) }"""
    model, x = parsed(text, functions=FUNCTIONS, axes=ints(0)), normal(3, 4)
    agree(td.jit(td.from_onnx(model), dynamic=True)(x), expected(model, x))


def test_a_function_that_needs_an_undefined_value_is_damaged():
    model = parsed("(float[2] x) => (float[2] y) { y = local.Inner(x) }", functions=FUNCTIONS.replace("(x) }", "(w) }"))
    with pytest.raises(ValueError, match="'Inner' needs 'w'"):
        td.from_onnx(model)


# Real models.


def downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 2000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None]).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}


@pytest.mark.download
def test_minilm_has_one_trace_for_every_batch_and_length():
    path = downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    function, session = td.jit(td.from_onnx(path), dynamic=True), onnxruntime.InferenceSession(path)
    for inputs in (tokens(2, 26), tokens(3, 11), tokens(5, 140), tokens(1, 7), tokens(4, 4)):
        np.testing.assert_allclose(function(**inputs), session.run(None, inputs)[0], rtol=0, atol=1e-4)
    assert function.cache_info().traces == 1


@pytest.mark.download
def test_int8_minilm_differs_only_by_roundings_at_ties():
    """A rounding that flips is magnified by every later one, so each stretch starts from ONNX Runtime's integers."""
    model, inputs = onnx.load(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")), tokens(1, 26)
    roundings = [node for node in model.graph.node if node.op_type == "DynamicQuantizeLinear"]
    model.graph.output.extend(onnx.ValueInfoProto(name=x) for node in roundings for x in (*node.input, *node.output))
    names = [x.name for x in model.graph.output]
    wanted = dict(zip(names, expected(model, *inputs.values())))

    quantize = td.jit(td.from_onnx(single("y, yscale, yzero = DynamicQuantizeLinear(x)", "N,L,D")))
    for node in roundings:
        for actual, name in zip(quantize(wanted[node.input[0]]), node.output):
            same(actual, wanted[name])
        model.graph.initializer.extend(onnx.numpy_helper.from_array(wanted[name], name) for name in node.output)
        model.graph.node.remove(node)
    agree(td.jit(td.from_onnx(model))(**inputs), wanted.values())


@pytest.mark.download
def test_piper_voice():
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    voice, session = td.from_onnx(path), onnxruntime.InferenceSession(path)
    compiled = []
    for length in (41, 30, 35, 52):
        phonemes = np.random.default_rng(length).integers(1, 100, (1, length))
        inputs = {"input": phonemes, "input_lengths": ints(length), "scales": floats(0, 1, 0)}
        np.testing.assert_allclose(voice(**inputs), session.run(None, inputs)[0], rtol=0, atol=1e-3)
        compiled.append(compiled_modules())
    assert compiled[-1] == compiled[1]
