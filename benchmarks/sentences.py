"""MiniLM embeds sentences of mixed lengths one at a time, on Treadle and on ONNX Runtime, in float32 and in int8.

Each turn is a new process. Its first pass begins once the weights are loaded, so Treadle's includes tracing and
compiling, with a warm cache on disk. Treadle's int8 is `nn.quantize` with `activation_bits=8`.
"""

import os
import re
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from contest import THREADS, Child, parser_for, positive, serve, set_up_machine, timed
from huggingface_hub import hf_hub_download
from records import save_serving

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
SENTENCES, LONGEST = 1000, 128

Embed = Callable[[np.ndarray], np.ndarray]


def on_treadle(precision: str) -> Embed:
    from minilm import load_minilm

    import treadle as td

    model = load_minilm(hf_hub_download(MODEL, "model.safetensors"))
    if precision == "int8":
        td.nn.quantize(model, group_size=128, activation_bits=8)
    embed = td.jit(model, dynamic={0: 1})
    return lambda tokens: embed(tokens).numpy()


def on_onnx_runtime(precision: str) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, ONNX_FILES[precision]), options)

    def embed(tokens: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        return session.run(None, inputs)[0].mean(1)

    return embed


FRAMEWORKS = {"treadle": on_treadle, "onnxruntime": on_onnx_runtime}


class Server:
    def __init__(self, framework: str) -> None:
        self.framework = framework

    def passes(self, precision: str, sentences: list[np.ndarray]) -> tuple[list[float], np.ndarray]:
        """Sentences a second in the first pass and in the second, and the embeddings."""
        embed, found = FRAMEWORKS[self.framework](precision), []
        speeds = [len(sentences) / timed(lambda: found.append(list(map(embed, sentences)))) for _ in range(2)]
        return speeds, np.concatenate(found[0])


def some_sentences() -> list[np.ndarray]:
    from tokenizers import Tokenizer

    from treadle.demo.corpus import python_manual

    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(LONGEST)
    texts = re.findall(r"[A-Z][a-z]+ [^.*=>|]+\.(?=\s)", python_manual())
    return [np.int64([tokenizer.encode(text).ids]) for text in texts[:SENTENCES]]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--turns", type=positive, default=3)
    arguments = parser.parse_args()
    if arguments.child:
        serve(Server(arguments.child))
        return
    import report

    instruction_set, processor = set_up_machine(arguments.threads, arguments.avx2)
    sentences = some_sentences()

    def turn(framework: str, precision: str, count: int = SENTENCES) -> tuple[list[float], np.ndarray]:
        with ExitStack() as cleanup:
            return Child(__file__, framework, arguments.threads, cleanup).call("passes", precision, sentences[:count])

    figures: dict[str, Any] = {}
    exact = None
    for precision in ONNX_FILES:
        turn("treadle", precision, 50)  # which fills the cache on disk
        turns = [[turn(framework, precision) for framework in FRAMEWORKS] for _ in range(arguments.turns)]
        exact = turns[0][1][1] if exact is None else exact
        cosines = [(x * exact).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(exact, axis=1) for _, x in turns[0]]
        if precision == "float32" and cosines[0].min() < 1 - 1e-5:
            sys.exit("THE EMBEDDINGS DIFFER")
        passes = [[statistics.median(each[side][0][n] for each in turns) for side in (0, 1)] for n in (0, 1)]
        figures[precision] = {"passes": passes, "cosines": [float(x.mean()) for x in cosines]}
    lengths = [x.size for x in sentences]
    print(f"{len(lengths)} sentences of {min(lengths)} to {max(lengths)} tokens, and {np.mean(lengths):.0f} on average")
    print(report.serving({"sentences": (processor, figures)}))
    if arguments.threads == THREADS and not arguments.avx2:
        save_serving(arguments.results, instruction_set, "sentences", (processor, figures))


if __name__ == "__main__":
    main()
