"""Fine-tune a sentence encoder from its ONNX file, to tell which of several text files a sentence comes from."""

import argparse
import re
from pathlib import Path

import numpy as np
from pretrained import InputError, fetch, read_tokenizer, run
from tqdm import trange

import treadle as td
from treadle import nn
from treadle.demo.corpus import TextError, read_text

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
BATCH, LENGTH, LEAST_SENTENCES = 16, 32, 10


class Classifier(nn.Module):
    """A linear layer on the mean of the encoder's features."""

    def __init__(self, encoder: nn.Module, classes: int) -> None:
        self.encoder = encoder
        self.head = nn.Linear(self.features(td.ones((1, 1), td.int64)).shape[-1], classes)

    def features(self, tokens: td.Array) -> td.Array:
        mask = tokens != 0
        states = self.encoder(input_ids=tokens, attention_mask=mask, token_type_ids=td.zeros_like(tokens))
        return states.mean(1, where=mask[..., None])

    def forward(self, tokens: td.Array) -> td.Array:
        return self.head(self.features(tokens))


def sentences_in(path: Path) -> list[str]:
    try:
        sentences = [x for x in re.split(r"(?<=[.!?])\s+|\n\s*\n", read_text(path, None)[0]) if len(x.split()) > 3]
    except TextError as error:
        raise InputError(str(error)) from None
    if len(sentences) < LEAST_SENTENCES:
        raise InputError(f"{path} has {len(sentences)} sentences, and {LEAST_SENTENCES} are needed.")
    return sentences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+", help="a file for each class")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=30, help="training steps (default: %(default)s)")
    parser.add_argument("--output", type=Path, help="an .onnx file for the whole classifier")
    arguments = parser.parse_args()
    if len(arguments.texts) < 2 or arguments.steps < 1:
        raise InputError("Give at least two files, and at least one step.")
    labelled = [(sentence, label) for label, path in enumerate(arguments.texts) for sentence in sentences_in(path)]
    tokenizer = read_tokenizer(arguments.model, 2**31)
    tokenizer.enable_truncation(LENGTH)
    tokenizer.enable_padding(length=LENGTH)
    tokens, labels = np.int64([tokenizer.encode(text).ids for text, _ in labelled]), np.int32([x for _, x in labelled])
    order = (rng := np.random.default_rng(0)).permutation(len(labels))
    held_out, training = np.split(order, [min(len(order) // 5, 128)])

    try:
        model = Classifier(td.from_onnx(fetch(arguments.model, "onnx/model.onnx")), len(arguments.texts))
    except (TypeError, ValueError) as error:
        raise InputError(" ".join(str(error).split())) from None
    optimizer = td.optim.AdamW(model.parameters(), lr=1e-4)

    @td.jit
    def step(tokens: td.Array, labels: td.Array) -> td.Array:
        loss, grads = nn.value_and_grad(model, lambda: nn.cross_entropy(model(tokens), labels))()
        optimizer.step(grads)
        return loss

    accuracy = td.jit(lambda: (model(td.asarray(tokens[held_out])).argmax(-1) == labels[held_out]).mean())
    before = accuracy().item()
    for _ in trange(arguments.steps, desc="training", unit="step"):
        batch = rng.choice(training, BATCH)
        td.eval(step(tokens[batch], labels[batch]))
    print(f"Held-out accuracy: {before:.1%} before, {accuracy().item():.1%} after")
    if arguments.output:
        td.jit(model).trace(td.ShapeDtype(("batch", "length"), td.int64)).export_onnx(arguments.output)


if __name__ == "__main__":
    run(main)
