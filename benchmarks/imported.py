"""Published models, unchanged: PyTorch's on the `torch.compile` backend, and ONNX files through `from_onnx`.

A first call starts from empty caches on disk. Inductor has its default settings, which like the backend's let the
weights change between calls.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from contest import (
    THREADS,
    Answer,
    Child,
    Run,
    answer_of,
    disagreement,
    parser_for,
    positive,
    selected,
    serve,
    set_up_machine,
    timed,
    turn,
)
from huggingface_hub import hf_hub_download
from records import Figures, Row, save_row
from sentences import MODEL, ONNX_FILES, ONNX_MODEL

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def pytorch(name: str, trains: bool, framework: str) -> Run:
    """A call of the model, or a step of plain SGD that gives the output and the first weight's gradient."""
    import torch
    import torch_models

    model, inputs = torch_models.load(name, batch=2 if trains else 1)
    f = model if framework == "torch" else torch.compile(model, backend=framework.replace("torch.compile", "inductor"))
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)

    def step() -> list[Any]:
        optimizer.zero_grad()
        (output := f(**inputs)[0]).square().mean().backward()
        optimizer.step()
        return [output.detach(), next(x.grad for x in model.parameters() if x.grad is not None)]

    return step if trains else torch.no_grad()(lambda: f(**inputs)[0])


def _onnx(path: str, inputs: dict[str, np.ndarray], framework: str) -> Run:
    if framework == "treadle":
        import treadle as td

        model = td.from_onnx(path)
        return lambda: model(**inputs).numpy()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    return partial(onnxruntime.InferenceSession(path, options).run, None, inputs)


def minilm(precision: str, shape: tuple[int, int], framework: str) -> Run:
    tokens = np.random.default_rng(0).integers(1000, 2000, shape)
    if framework == "ported":
        from minilm import load_minilm

        import treadle as td

        model = load_minilm(hf_hub_download(MODEL, "model.safetensors"))
        features = td.jit(model.features, dynamic=True)
        return lambda: features(tokens).numpy()
    inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return _onnx(hf_hub_download(ONNX_MODEL, ONNX_FILES[precision]), inputs, framework)


def voice_inputs(phonemes: str = PHONEMES) -> dict[str, np.ndarray]:
    """The scales are those of the noise, the length and the noise in the durations."""
    with open(hf_hub_download(VOICE[0], f"{VOICE[1]}.json"), encoding="utf-8") as file:
        numbers = json.load(file)["phoneme_id_map"]
    ids = np.int64([[number for symbol in f"^{'_'.join(phonemes)}_$" for number in numbers[symbol]]])
    return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}


def piper(framework: str) -> Run:
    return _onnx(hf_hub_download(*VOICE), voice_inputs(), framework)


_TORCH, _ONNX = ("treadle", "torch", "torch.compile"), ("treadle", "onnxruntime")
#: Rounding flips some ReLUs, which puts even PyTorch's own gradient up to 5e-3 from the one in float64.
_FLIPS = {("ResNet-50", "training"): 1e-2}
#: What makes each row's call, its frameworks, and the tolerance. Rounding to int8 magnifies the least difference.
ROWS: dict[str, tuple[Callable[[str], Run], tuple[str, ...], float]] = {
    **{
        f"{name}, {mode}": (partial(pytorch, name, mode == "training"), _TORCH, _FLIPS.get((name, mode), 1e-3))
        for mode in ("inference", "training")
        for name in ("ResNet-50", "ViT", "BERT", "T5", "Whisper", "SmolLM2")
    },
    **{
        f"MiniLM, {precision}, {shape[0]} x {shape[1]}": (partial(minilm, precision, shape), _ONNX + more, tolerance)
        for precision, more, tolerance in (("float32", ("ported",), 1e-3), ("int8", (), 0.1))
        for shape in ((1, 26), (8, 128))
    },
    "Piper, a sentence": (piper, _ONNX, 1e-3),
}


class Server:
    def __init__(self, framework: str) -> None:
        self.framework = framework

    def first(self, name: str) -> tuple[float, Answer]:
        self.run, answers = ROWS[name][0](self.framework), []
        seconds = timed(lambda: answers.append(answer_of(self.run, np.array)))
        self.run()
        return seconds, answers[0]

    def turn(self) -> float:
        return turn(self.run)


def measured(name: str, threads: int, turns: int) -> dict[str, Figures]:
    _, frameworks, tolerance = ROWS[name]
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        caches = {key: os.path.join(folder, key) for key in ("TREADLE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        children = {each: Child(__file__, each, threads, cleanup, **caches) for each in frameworks}
        firsts = {each: child.call("first", name) for each, child in children.items()}
        if fault := disagreement(firsts["treadle"][1], firsts[frameworks[1]][1], tolerance):
            sys.exit(f"THE ANSWERS DIFFER in {name}: {fault}")
        times = zip(*([child.call("turn") for child in children.values()] for _ in range(turns)))
        return {each: Figures(list(own), firsts[each][0]) for each, own in zip(frameworks, times)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("rows", nargs="*", help="parts of the names of rows")
    parser.add_argument("--turns", type=positive, default=5)
    arguments = parser.parse_args()
    if arguments.child:
        serve(Server(arguments.child))
        return
    import report

    instruction_set, processor = set_up_machine(arguments.threads, arguments.avx2)
    results = {}
    for name in selected(dict.fromkeys(ROWS, ()), arguments.rows):
        results[name] = Row.measured(processor, measured(name, arguments.threads, arguments.turns))
        print(f"{name}: {results[name].ratio:.2f}", flush=True)
        if arguments.threads == THREADS and not arguments.avx2:
            save_row(arguments.results, f"imported-{instruction_set}", name, results[name])
    print(report.imported(results))


if __name__ == "__main__":
    main()
