import pickle

import numpy as np
import pytest

import treadle as td
from tests.support.helpers import close, normal, run_python
from tests.support.native_programs import Built, missing_tools
from treadle import nn

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
IDS = np.array([[3, 39, 0, 5], [7, 1, 7, 2], [9, 9, 8, 30]])


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def original(torch):
    class Tied(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(40, 32), torch.nn.Linear(32, 40, bias=False)
            self.blocks = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(2))
            self.head.weight, self.blocks[1].bias.requires_grad = self.embed.weight, False
            self.register_buffer("gain", torch.full((32,), 0.5), persistent=False)

        def forward(self, ids, twice=False):
            x = self.embed(ids) * self.gain
            for block in self.blocks:
                x = x + block(x).tanh()
            return {"logits": self.head(x) * (1 + twice), "parts": (x.sum(), None)}

    torch.manual_seed(0)
    return Tied()


@pytest.fixture(scope="module")
def pickled(torch, original):
    sizes = {"ids": {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=6)}, "twice": None}
    return pickle.dumps(td.from_torch(original, (IDS,), {"twice": False}, dynamic_shapes=sizes))


@pytest.fixture
def model(pickled):
    return pickle.loads(pickled)


@pytest.fixture(scope="module")
def logits(torch, original):
    return lambda ids: original(torch.tensor(ids))["logits"].detach().numpy()


def test_it_has_the_same_names_and_results(model, original, logits):
    assert list(model.parameters()) == [name for name, _ in original.named_parameters()]
    assert model.state_dict().keys() == original.state_dict().keys()
    assert model.head.weight is model.embed.weight and not model.blocks[-1].bias.requires_grad
    f = td.jit(model, dynamic=True)
    for ids in (IDS, IDS.T, IDS[:1, :1]):
        close(f(ids)["logits"], logits(ids))
    assert f(ids=IDS)["parts"][1] is None


def test_it_needs_no_pytorch(pickled, logits, tmp_path):
    (tmp_path / "model").write_bytes(pickled)
    code = f"""
        import pickle, sys
        sys.modules["torch"] = None
        print(pickle.load(open({str(tmp_path / "model")!r}, "rb"))([[3, 39]])["logits"][0, 1, 2].item())
    """
    assert float(run_python(code)) == pytest.approx(logits([[3, 39]])[0, 1, 2], rel=1e-5)


def test_gradients_match_within_a_memory_budget_too(torch, model, original):
    original(torch.tensor(IDS))["logits"].square().mean().backward()
    step = nn.value_and_grad(model, lambda ids: (model(ids)["logits"] ** 2).mean())
    for f in (step, td.jit(step, sublinear_memory_config=td.SublinearMemoryConfig(budget=1 << 20))):
        grads = f(IDS)[1]
        assert len(grads) == 4
        for name, grad in grads.items():
            close(grad, original.get_parameter(name).grad)


def test_it_can_be_batched_dumped_and_run_in_c(model, logits, tmp_path):
    close(td.vmap(lambda ids: model(ids[None])["logits"][0])(IDS), logits(IDS))
    program = td.jit(lambda ids: model(ids)["logits"]).trace(IDS)
    program.dump(tmp_path / "dump", optimize_for_inference=True)
    close(td.load_program(tmp_path / "dump")(IDS), logits(IDS))
    if not missing_tools(None):
        close(Built(program, tmp_path).run([IDS], [logits(IDS)]).outputs[0], logits(IDS))


def test_it_can_be_quantised(model, logits):
    nn.quantize(model, activation_bits=8)
    assert list(model.parameters()) == ["blocks.0.bias", "blocks.1.bias"] and model.head.weight is model.embed.weight
    assert td.jit(model).trace(IDS).explain().count("round_rows [") == 3
    close(model(IDS)["logits"], logits(IDS), 0.02)


def test_a_call_that_the_graph_was_not_made_for_is_refused(model):
    with pytest.raises(ValueError, match="twice=False, but got True"):
        model(IDS, twice=True)
    with pytest.raises(td.ShapeError, match="size of 8, outside"):
        model(np.tile(IDS, 2))
    with pytest.raises(td.ShapeError, match="'ids' needs the shape"):
        model(IDS[0])
    for call in (model, lambda: model(IDS, mask=IDS)):
        with pytest.raises(TypeError, match=r"takes \['ids', 'twice'\]"):
            call()


def test_both_modes_are_imported_and_buffers_are_written(torch):
    original, x = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(0.5)).eval(), normal(500, 4) + 3
    model = td.from_torch(original, (torch.tensor(x),))
    f = td.jit(model)
    assert not (model.training or original.training)
    close(f(x), original(torch.tensor(x)).detach())
    model.train(), original.train()(torch.tensor(x))
    first = f(x).numpy()
    for name, value in original.state_dict().items():
        close(model.state_dict()[name], value)
    assert 0.45 < (first == 0).mean() < 0.55 and (first != f(x).numpy()).any()


def test_an_exported_program_with_a_branch(torch):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 3, (x,))

    f = td.jit(td.from_torch(torch.export.export(Branching(), (torch.ones(3),))))
    close(f(td.ones(3)), np.sin(np.ones(3)))
    close(f(-td.ones(3)), np.full(3, -3))


def test_every_missing_op_is_listed_with_a_node(torch):
    ops = []
    for name in ("first", "second"):
        ops.append(
            torch.library.custom_op(
                f"from_torch_tests::{name}", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
            )
        )
        ops[-1].register_fake(torch.empty_like)

    class Novel(torch.nn.Module):
        def forward(self, x):
            return ops[1](ops[0](x))

    with pytest.raises(NotImplementedError, match=r"tests.first.default, as in the node 'first'\n.*tests.second"):
        td.from_torch(Novel(), (torch.ones(2),))
    with pytest.raises(TypeError, match="got function"):
        td.from_torch(lambda x: x)


def two_layers(torch, forward):
    torch.manual_seed(0)
    module = type("Two", (torch.nn.Module,), {"forward": forward})()
    module.a, module.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    return module


@pytest.mark.parametrize("way", ["module", "under no_grad", "in inference mode", "program"])
def test_no_gradient_passes_through_a_no_grad_block(torch, way):
    def forward(self, x):
        y = self.a(x)
        with torch.no_grad():
            target = self.b(y).tanh().mul_(2)
            y.add_(1)
        return (y - target).square().sum()

    module, x = two_layers(torch, forward), torch.randn(3, 4)
    source = torch.export.export(module, (x,)) if way == "program" else module
    before = str(source)
    with torch.inference_mode(way == "in inference mode"), torch.set_grad_enabled(way != "under no_grad"):
        own = td.from_torch(source) if way == "program" else td.from_torch(source, (x,))
    assert str(source) == before
    _, grads = nn.value_and_grad(own, own)(td.array(x.numpy()))
    module(x).backward()
    for name, parameter in module.named_parameters():
        wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        np.testing.assert_allclose(grads[name], wanted.numpy(), rtol=1e-4, atol=1e-5)


WRITES = {
    "scaled": "with no_grad(): y.mul_(3)",
    "by another": "with no_grad(): y *= z",
    "a row": "with no_grad(): y[0].clamp_(min=0)",
    "assigned": "with no_grad(): y[:, 1:3] = z[:, :2]",
    "into out": "with no_grad(): torch.mul(z, z, out=y)",
    "an older view": "v = y.t()\nwith no_grad(): y.mul_(3); z.add_(v.t())\nz = z * v.t()",
    "a piece": "with no_grad(): y.chunk(2, 1)[1].mul_(3)",
    "a parameter": "with no_grad(): self.b.weight.clamp_(-0.2, 0.2)\nz = self.b(y)",
    "a buffer": "with no_grad(): self.mean.lerp_(y, 0.5)\ny = y - self.mean",
    "a new tensor": "with no_grad(): t = z * 2\nt += y\nt[0] *= 3\nz = t",
    "turned on again": "with no_grad():\n  t = z * 2\n  with torch.enable_grad(): z = t * y\n  y.mul_(t)",
    "under autocast": "with no_grad(), torch.autocast('cpu', enabled=False): y.mul_(z); z = z * 2",
    "a cast that does nothing": "with no_grad(): s = y.float().abs().max(); t = z.contiguous()\nz = t / s",
    "a cast parameter": "with no_grad(): s = self.b.weight.to(y.dtype).norm()\nz = self.b(y) / s",
    "a cast of a new tensor": "with no_grad(): t = (z * 2).float(); u = y.double()\nz = t * u.float()",
    "dropout that is off": "with no_grad(): t = torch.nn.functional.dropout(y, 0.5, False)\nz = z * t",
    "a new layout": "with no_grad(): y.unsqueeze_(0); t = (z * 2).unsqueeze_(0)\nz = z * t",
    "several outs": "i = torch.empty(3, 4, dtype=torch.long)\nwith no_grad(): torch.sort(z * 2, out=(y, i))",
    "its bits": "with no_grad(): y.view(torch.int32).bitwise_and_(-1024)",
    "inference mode": "with torch.inference_mode(): t = y * 2\nz = z * t.clone()",
    "cut off": "t = y * 2; t.detach_(); z = z * t",
    "detached": "y.detach().mul_(3)",
    "a detached row": "y.detach()[1].mul_(3); z[1].detach().add_(y[0])",
    "detached and tracked": "d = z.detach(); d += y; d *= 3; z *= 2; y = y * d",
    "detached twice": "d = y.detach(); e = d[1:].detach(); e *= 3; z = z * d",
    "under a detached alias": "d = y.detach(); y *= 3; z = z * d",
    "a detached copy": "d = x.detach().t().reshape(-1); d *= 3; z = z * d.view(3, 4)",
}


@pytest.mark.parametrize("case", WRITES)
def test_a_write_that_pytorch_does_not_record_changes_the_value_and_not_the_history(torch, case):
    lines = ["y, z = self.a(x), self.b(x) * 1", *WRITES[case].splitlines(), "return (y.sin() * z.cos()).sum()"]
    names = {"torch": torch, "no_grad": torch.no_grad}
    exec("\n  ".join(["def forward(self, x):", *lines]), names)
    module, x = two_layers(torch, names["forward"]), torch.randn(3, 4)
    module.register_buffer("mean", torch.ones(3, 4))
    own = td.from_torch(module, (x,))
    loss, grads = nn.value_and_grad(own, own)(td.array(x.numpy()))
    wanted = module(x)
    wanted.backward()
    np.testing.assert_allclose(loss, wanted.item(), rtol=1e-5, atol=1e-6)
    for name, parameter in module.named_parameters():
        wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        np.testing.assert_allclose(grads[name], wanted.numpy(), rtol=1e-4, atol=1e-5)
    for name, value in module.state_dict().items():
        np.testing.assert_allclose(own.state_dict()[name], value.numpy(), rtol=1e-5, atol=1e-6)


def test_a_backward_that_export_drops_is_warned_of(torch):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.round()

        @staticmethod
        def backward(context, grad):
            return grad

    def forward(self, x):
        return StraightThrough.apply(self.a(x))

    with pytest.warns(Warning, match="drops the `backward` of StraightThrough,"):
        td.from_torch(two_layers(torch, forward), (torch.ones(4),))


def doubled_in_training(module, x):
    return x * (1 + module.training)


@pytest.mark.parametrize("way", ["decorated", "inner", "global"])
def test_the_mode_switches_wherever_the_code_looks_at_it(torch, way):
    forward = {
        "decorated": torch.enable_grad()(lambda self, x: x * (1 + self.training)),
        "inner": lambda self, x: next(y * (1 + self.training) for y in [x]),
        "global": lambda self, x: doubled_in_training(self, x) + 0,
    }[way]
    own = td.from_torch(two_layers(torch, forward), (torch.ones(1),))
    assert [own.train(mode)(td.ones(1)).item() for mode in (True, False)] == [2, 1]
