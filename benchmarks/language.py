"""SmolLM2 on Treadle and on llama.cpp, with 16-, 8- and 4-bit weights: speed, resident memory and perplexity.

Both read the same GGUF files, which llama.cpp quantised, and keep a 16-bit cache. llama.cpp counts with the better of
its two kinds of attention. Each token is chosen greedily, and passes through Python on both sides.
"""

import itertools
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from contest import THREADS, Child, parser_for, positive, serve, set_up_machine, timed
from records import save_serving

sys.path.append(str(Path(__file__).parents[1] / "examples"))

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDTHS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
CONTEXT, PROMPT, BATCH, WRITTEN = 1100, 256, 8, 24
DEPTHS = (64, 1000)
#: Perplexity is over this many windows of this many tokens, each from an empty cache.
WINDOWS, WINDOW = 8, 512
PEERS = ("llama.cpp", "llama.cpp flash")


class Runner:
    """In a child. A subclass has `write(prompt)`, which does not read again what the last prompt began with."""

    def write(self, prompt: list[int]) -> Iterator[Any]:
        raise NotImplementedError

    def logits(self, window: list[int]) -> np.ndarray:
        raise NotImplementedError

    def prefill(self, text: list[int]) -> float:
        """Tokens a second, until the first new one is known."""
        next(self.write(text[-2:]))
        return PROMPT / timed(lambda: next(self.write(text[:PROMPT])))

    def decode(self, text: list[int], depth: int) -> float:
        return 1 / _token_time(self.write(text[:depth]))

    def resident(self) -> int:
        """In bytes. A mapped file counts as far as it has been read."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096

    def perplexity(self, windows: list[list[int]]) -> float:
        from scipy.special import log_softmax

        chances = (log_softmax(self.logits(each)[:-1], -1)[range(len(each) - 1), each[1:]] for each in windows)
        return float(np.exp(-np.mean(list(chances))))


def _token_time(tokens: Iterator[Any]) -> float:
    return float(np.median(np.diff([time.perf_counter() for _ in itertools.islice(tokens, WRITTEN + 1)])))


class OnTreadle(Runner):
    def load(self, source: str, bits: int | None = None) -> None:
        from chat import Decoder
        from llama_files import load_model

        self.model = load_model(source, bits)
        self.decoder, self.batched = Decoder(self.model, 1, CONTEXT), None

    def write(self, prompt: list[int]) -> Iterator[Any]:
        return self.decoder.write([prompt])

    def logits(self, window: list[int]) -> np.ndarray:
        import treadle as td

        self.forward = getattr(self, "forward", None) or td.jit(self.model)
        return self.forward(np.int32([window]))[0].numpy()

    def decode_batch(self, text: list[int]) -> float:
        """Each row has a length of its own."""
        from chat import Decoder

        self.batched = self.batched or Decoder(self.model, BATCH, 2 * DEPTHS[0] + WRITTEN)
        prompts = [text[100 * row :][: DEPTHS[0] - BATCH + 2 * row] for row in range(BATCH)]
        return BATCH / _token_time(self.batched.write(prompts))

    def sizes(self) -> tuple[int, int]:
        """The bytes of the weights, and of the cache for one position."""
        config, refs = self.model.config, self.model.parameters() | self.model.buffers()
        per_token = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        return sum(ref.nbytes for ref in refs.values()), per_token

    def bandwidth(self) -> float:
        """Bytes a second, as the threads sum an array that no cache holds."""
        import treadle as td

        x, total = td.ones(1 << 27), td.jit(td.sum)
        td.eval(x)
        return x.nbytes / min(timed(lambda: total(x).item()) for _ in range(10))


class OnLlamaCpp(Runner):
    def __init__(self, flash: bool, threads: int) -> None:
        self.options = {"flash_attn": flash, "n_threads": threads, "n_threads_batch": threads, "verbose": False}

    def load(self, source: str, keeps_logits: bool = False) -> None:
        from llama_cpp import Llama

        self.model = Llama(source, n_ctx=CONTEXT, logits_all=keeps_logits, **self.options)

    def write(self, prompt: list[int]) -> Iterator[Any]:
        from llama_cpp import llama_get_logits_ith

        model = self.model
        model.n_tokens = model.longest_token_prefix(model.input_ids[: model.n_tokens].tolist(), prompt[:-1])
        tokens = prompt[model.n_tokens :]
        while True:
            model.eval(tokens)
            yield (tokens := [np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), [model.n_vocab()]).argmax()])

    def logits(self, window: list[int]) -> np.ndarray:
        self.model.reset()
        self.model.eval(window)
        return self.model.scores[: len(window)]


def prepared(source: str) -> tuple[dict[int, str], list[int]]:
    """The files, which are made once, and the tokens of Python's manual."""
    import gguf
    import llama_cpp
    import platformdirs
    from gguf_files import write_gguf
    from pretrained import fetch, fetch_weights
    from tokenizers import Tokenizer

    from treadle.demo.corpus import python_manual

    fetch_weights(source), fetch(source, "config.json"), fetch(source, "tokenizer_config.json")
    vocabulary = fetch(source, "tokenizer.json")
    folder = platformdirs.user_cache_path("treadle-benchmarks", ensure_exists=True)
    paths = {bits: folder / f"{Path(source).name}-{name}.gguf" for bits, name in WIDTHS.items()}
    for bits, path in paths.items():
        if path.exists():
            continue
        partial = path.with_suffix(".part")
        if bits == 16:
            write_gguf(vocabulary.parent, partial, gguf.GGMLQuantizationType.F16)
        else:
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = gguf.LlamaFileType[f"MOSTLY_{WIDTHS[bits]}"]
            if llama_cpp.llama_model_quantize(bytes(paths[16]), bytes(partial), options):
                sys.exit(f"llama.cpp could not make {path}.")
        partial.rename(path)
    text = Tokenizer.from_file(str(vocabulary)).encode(python_manual()[:50_000]).ids
    return {bits: str(path) for bits, path in paths.items()}, text


def speeds(path: str, text: list[int], threads: int, turns: int) -> dict[str, Any]:
    with ExitStack() as cleanup:
        # Neither side allocates as it runs, so freed memory may go back to the system, as it does by default.
        settings = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(128 << 10))
        children = {name: Child(__file__, name, threads, cleanup, **settings) for name in ("treadle", *PEERS)}
        ours, figures = children["treadle"], {}

        def contest(*call: Any) -> list[float]:
            rounds = [[child.call(*call) for child in children.values()] for _ in range(turns + 1)]
            own, *peers = map(statistics.median, zip(*rounds[1:]))
            return [own, max(peers)]

        for child in children.values():
            child.call("load", path)
        figures["prefill"] = contest("prefill", text)
        figures["decode"] = [contest("decode", text, depth) for depth in DEPTHS]
        figures["resident"] = [ours.call("resident"), min(children[name].call("resident") for name in PEERS)]
        rounds = [[ours.call("decode_batch", text), ours.call("decode", text, DEPTHS[0])] for _ in range(turns + 1)]
        figures["batch"] = list(map(statistics.median, zip(*rounds[1:])))
        weights, per_token = ours.call("sizes")
        bandwidth = ours.call("bandwidth")
        shares = [(weights + depth * per_token) * own / bandwidth for depth, (own, _) in zip(DEPTHS, figures["decode"])]
        return figures | {"held": weights + CONTEXT * per_token, "bandwidth": bandwidth, "shares": shares}


def perplexity(framework: str, text: list[int], threads: int, *model: Any) -> float:
    with ExitStack() as cleanup:
        child = Child(__file__, framework, threads, cleanup)
        child.call("load", *model)
        return child.call("perplexity", np.reshape(text[: WINDOWS * WINDOW], (WINDOWS, WINDOW)).tolist())


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder, with SmolLM2's kind of tokenizer")
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--turns", type=positive, default=5)
    parser.add_argument("--only", choices=("speed", "perplexity"), help="measure one of the two")
    arguments = parser.parse_args()
    if arguments.child:
        threads = int(os.environ["OMP_NUM_THREADS"])
        serve(OnTreadle() if arguments.child == "treadle" else OnLlamaCpp(arguments.child == PEERS[1], threads))
        return
    import report

    threads, source = arguments.threads, arguments.model
    (instruction_set, processor), (paths, text) = set_up_machine(threads, arguments.avx2), prepared(source)
    results: dict[str, dict[str, Any]] = {}
    if arguments.only != "perplexity":
        results["speed"] = {WIDTHS[n]: speeds(paths[n], text, threads, arguments.turns) for n in arguments.bits}
    if arguments.only != "speed":
        results["perplexity"] = {"32": [perplexity("treadle", text, threads, source, 32)]}
        for bits in arguments.bits:  # from the hub's weights, from the file, and llama.cpp's from the file
            models = ("treadle", source, bits), ("treadle", paths[bits]), (PEERS[1], paths[bits], True)
            results["perplexity"][str(bits)] = [perplexity(name, text, threads, *model) for name, *model in models]
    print(report.serving({name: (processor, figures) for name, figures in results.items()}))
    if (threads, source, len(arguments.bits), arguments.avx2) == (THREADS, MODEL, len(WIDTHS), False):
        for name, figures in results.items():
            save_serving(arguments.results, instruction_set, name, (processor, figures))


if __name__ == "__main__":
    main()
