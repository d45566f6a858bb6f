"""Train a small convolutional network, with batch norm, on scikit-learn's 8x8 handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treadle as td
from treadle import nn

BATCH = 64
EPOCHS = 10


def make_model() -> nn.Module:
    def convolution(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    return nn.Sequential(
        convolution(1, 16),
        convolution(16, 32),
        nn.MaxPool2d(2),
        lambda x: x.reshape(x.shape[0], -1),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: np.ndarray, labels: np.ndarray) -> None:
    steps = len(images) // BATCH  # in an epoch
    optimizer = td.optim.AdamW(model.parameters(), td.optim.cosine_decay(5e-3, EPOCHS * steps))

    @td.jit
    def step(images: td.Array, labels: td.Array) -> td.Array:
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(images), labels))()
        optimizer.step(grads)
        return loss

    rng = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        batches = rng.permutation(len(images))[: steps * BATCH].reshape(steps, BATCH)
        losses = [step(images[batch], labels[batch]).item() for batch in batches]
        print(f"Epoch {epoch}: loss {np.mean(losses):.4f}")


def main() -> None:
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    images, held_out, labels, answers = train_test_split(images, digits.target, test_size=0.25, random_state=0)
    td.random.seed(0)
    model = make_model()
    train(model, images, labels)
    correct = (model.eval()(held_out).argmax(-1) == answers).sum().item()
    print(f"Held-out accuracy: {correct / len(answers):.1%} ({correct} of {len(answers)})")


if __name__ == "__main__":
    main()
