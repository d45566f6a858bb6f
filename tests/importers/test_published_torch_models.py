"""Published PyTorch models by both ways in, beside eager PyTorch: the output, and the gradient of every weight."""

import numpy as np
import pytest

import treadle as td
from treadle import nn

pytestmark = [pytest.mark.peer, pytest.mark.download, pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def results_of(model, f, inputs):
    model.zero_grad()
    (output := f(**inputs)[0]).square().mean().backward()
    return output.detach(), {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def assert_near(found, wanted):
    """The output by its largest error, and the gradients as one vector, since some are rounding errors alone."""
    (output, grads), (true_output, true_grads) = found, wanted
    assert np.abs(np.asarray(output) - true_output.numpy()).max() <= 1e-3 * true_output.abs().max()
    errors = [np.linalg.norm(np.asarray(grads[name]) - grad.numpy()) for name, grad in true_grads.items()]
    assert np.linalg.norm(errors) <= 1e-3 * np.linalg.norm([grad.norm() for grad in true_grads.values()])


@pytest.mark.parametrize("name", ["ResNet-50", "ViT", "BERT", "T5", "Whisper", "SmolLM2"])
def test_the_output_and_the_gradients_match(name):
    import torch
    import torch_models

    model, inputs = torch_models.load(name)
    wanted = results_of(model, model, inputs)
    assert_near(results_of(model, torch.compile(model, backend="treadle"), inputs), wanted)

    imported = td.from_torch(model, (), inputs)

    def loss(**inputs):
        output = imported(**inputs)[0]
        return (output**2).mean(), output

    step = td.jit(nn.value_and_grad(imported, loss, has_aux=True))
    (_, output), grads = step(**{key: x.numpy() for key, x in inputs.items()})
    assert_near((output, grads), wanted)
