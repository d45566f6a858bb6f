"""Forward hooks, and the traces, copies and pickles of modules that have them."""

import copy
import pickle

import pytest

import treadle as td
from treadle import nn


class Affine(nn.Module):
    def forward(self, x, shift=0):
        return 2 * x + shift


def negated(module, args, output):
    return -output


def called_with_hooks(module):
    """What hooks of every kind see and do. It reads the same for a PyTorch module."""
    seen = []
    module.register_forward_hook(lambda m, args, y: y + 100)
    module.register_forward_hook(lambda m, args, y: seen.append((m is module, args, y)))
    module.register_forward_hook(lambda m, args, kwargs, y: y * kwargs["shift"], prepend=True, with_kwargs=True)
    module.register_forward_pre_hook(lambda m, args: args[0] + 1)
    module.register_forward_pre_hook(lambda m, args: (args[0] * 5,), prepend=True)
    module.register_forward_pre_hook(lambda m, args, kwargs: (args, {"shift": kwargs["shift"] + 1}), with_kwargs=True)
    once = module.register_forward_pre_hook(lambda m, args: (seen.append(args), once.remove())[0])
    return module(1, shift=2), module(0, shift=0), seen


def test_order_and_arguments():
    assert called_with_hooks(Affine()) == (145, 103, [(6,), (True, (6,), 145), (True, (1,), 103)])


@pytest.mark.peer
def test_order_and_arguments_beside_pytorch():
    import torch

    theirs = type("Affine", (torch.nn.Module,), {"forward": Affine.forward})()
    assert called_with_hooks(Affine()) == called_with_hooks(theirs)


def test_a_handle_removes_its_own_registration_once():
    module = Affine()
    first, _ = module.register_forward_hook(negated), module.register_forward_hook(negated)
    assert module(1) == 2
    first.remove(), first.remove()
    assert module(1) == -2


def test_no_trace_is_stale():
    model = nn.Sequential(Affine())
    inner = td.jit(model)
    outer = td.jit(lambda x: td.value_and_grad(inner)(x))
    assert [y.item() for y in outer(3.0)] == [6, 2]
    for factor in (5, 7):
        with model[0].register_forward_hook(lambda module, args, y, factor=factor: factor * y):
            assert [y.item() for y in (*outer(3.0), inner(3.0))] == [6 * factor, 2 * factor, 6 * factor]
        assert [y.item() for y in (*outer(3.0), inner(3.0))] == [6, 2, 6]
    assert outer.cache_info().traces == 4


def test_a_hook_that_lasts_for_one_traced_call_does_not_keep_retracing():
    module = Affine()

    @td.jit
    def hooked(x):
        with module.register_forward_hook(negated):
            return module(x)

    assert [hooked(x).item() for x in range(5)] == [0, -2, -4, -6, -8]
    assert hooked.cache_info().traces <= 2


def test_a_hook_writes_a_ref_on_each_compiled_call():
    module, total = Affine(), td.Ref(td.zeros(()))

    def add(module, args, output):
        total[...] += output

    module.register_forward_hook(add)
    jitted = td.jit(module)
    jitted(1.0), jitted(2.0)
    assert total.item() == 6


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_hooks_of_its_own(copied):
    module = Affine()
    handle = module.register_forward_hook(negated)
    twin = copied(module)
    handle.remove()
    assert (module(1), twin(1)) == (2, -2)
    twin.register_forward_pre_hook(lambda module, args: 5)
    assert (module(1), twin(1)) == (2, -10)


def test_a_handle_that_is_copied_with_its_module_serves_the_copy():
    module = Affine()
    twin, handle = copy.deepcopy((module, module.register_forward_hook(negated)))
    handle.remove()
    assert (module(1), twin(1)) == (-2, 2)


def test_bad_hooks():
    module = Affine()
    with pytest.raises(TypeError, match=r"must be a function, but got int.*test_hooks.py"):
        module.register_forward_hook(3)
    module.register_forward_pre_hook(lambda module, args, kwargs: args, with_kwargs=True)
    with pytest.raises(TypeError, match=r"must return None or \(args, kwargs\).*test_hooks.py"):
        module(1, 2)
