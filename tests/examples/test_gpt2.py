import http.server
import json
import os
import re
import subprocess
import sys
import threading

import finetune
import generate
import numpy as np
import pytest
from generate import Writer, choose
from gpt2 import DEFAULT_MODEL, Cache, load_model, load_tokenizer
from lora import add_adapters, merge_adapters
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import treadle as td
from tests.support.helpers import close, compiled_modules, normal, same
from tests.support.scripts import edit_config, refusal, run_script
from treadle.demo.corpus import python_manual

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 256, 24, 16, 2, 2
PROMPT = [40, 7, 200, 7, 93]
TEXT = "the quick brown fox jumps over the lazy dog. " * 20


def random_weights():
    shapes = {"wte": (VOCABULARY, WIDTH), "wpe": (POSITIONS, WIDTH), "ln_f": (WIDTH,)}
    linears = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for layer in range(LAYERS):
        shapes |= {f"h.{layer}.{name}": (rows * WIDTH, columns * WIDTH) for name, (rows, columns) in linears.items()}
        shapes |= {f"h.{layer}.{name}": (WIDTH,) for name in ("ln_1", "ln_2")}
    weights = {}
    for seed, (name, shape) in enumerate(shapes.items()):
        weights[f"{name}.weight"] = (len(shape) == 1) + 0.3 * normal(*shape, seed=seed)
        if name not in ("wte", "wpe"):
            weights[f"{name}.bias"] = 0.1 * normal(shape[-1], seed=100 + seed)
    return weights


WEIGHTS = random_weights()


def numpy_logits(tokens):
    def linear(name, x):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    length = len(tokens)
    x = WEIGHTS["wte.weight"][tokens].astype(np.float64) + WEIGHTS["wpe.weight"][:length]
    for h in (f"h.{layer}" for layer in range(LAYERS)):
        q, k, v = linear(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x)).reshape(length, 3, HEADS, -1).transpose(1, 2, 0, 3)
        scores = np.where(np.tri(length), q @ k.mT / np.sqrt(WIDTH / HEADS), -np.inf)
        x = x + linear(f"{h}.attn.c_proj", np.hstack(softmax(scores, -1) @ v))
        y = linear(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x))
        x = x + linear(f"{h}.mlp.c_proj", y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))))
    return norm("ln_f", x) @ WEIGHTS["wte.weight"].T


def numpy_greedy(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(int(numpy_logits(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def folder(tmp_path):
    """A tiny random GPT-2, as it would be on the hub."""
    folder = tmp_path / "model"
    folder.mkdir()
    sizes = {"vocab_size": VOCABULARY, "n_positions": POSITIONS, "n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "eos_token_id": None, **sizes}))
    save_file(WEIGHTS | {"h.0.attn.bias": np.tri(POSITIONS)}, folder / "model.safetensors")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def model(folder):
    return load_model(str(folder))


def cached_logits(model, tokens, prompt_length):
    """The logits from the prompt's last token on, with the rest fed one at a time."""
    caches = [Cache(model.config, len(tokens)) for _ in model.h]
    step = td.jit(lambda tokens, start: model.next_logits(tokens, caches, start))
    rows = [step(td.asarray(tokens[:prompt_length]), 0)]
    return np.stack(rows + [step(td.asarray([tokens[n]]), n) for n in range(prompt_length, len(tokens))])


def test_logits_match_numpy_with_and_without_the_cache(model):
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=POSITIONS).tolist()
    close(td.jit(model)(td.asarray([tokens]))[0], numpy_logits(tokens))
    close(cached_logits(model, tokens, len(PROMPT)), numpy_logits(tokens)[len(PROMPT) - 1 :])


def test_a_checkpoint_may_have_the_names_of_a_model_with_a_head(folder):
    renamed = {f"transformer.{name}": weight for name, weight in WEIGHTS.items()}
    save_file(renamed | {"lm_head.weight": WEIGHTS["wte.weight"]}, folder / "model.safetensors")
    same(load_model(str(folder)).h[1].mlp.c_fc.weight, WEIGHTS["h.1.mlp.c_fc.weight"].T)


def test_greedy_tokens_match_numpy_and_a_writer_can_be_used_again(model):
    writer = Writer(model, POSITIONS)
    for prompt in (PROMPT, PROMPT[::-1], PROMPT[:1]):
        assert list(writer.write(prompt)) == numpy_greedy(prompt, POSITIONS)


@pytest.mark.parametrize("options", [(), (0.8,), (0.8, 5)], ids=["greedy", "temperature", "top-k"])
def test_nothing_is_compiled_per_token(model, options):
    writer = Writer(model, POSITIONS, *options)
    tokens = writer.write(PROMPT)
    next(tokens), next(tokens)
    modules = compiled_modules()
    assert len(list(tokens)) == POSITIONS - len(PROMPT) - 2
    assert compiled_modules() == modules
    assert writer.step.cache_info().traces == writer.step.cache_info().compiles == 2


def test_a_token_copies_no_weight_and_no_cache(model):
    writer = Writer(model, 4096)  # so that a cache is larger than all the temporaries
    tokens = writer.write(PROMPT)
    next(tokens), next(tokens)
    td.reset_peak_memory()
    before = td.get_active_memory()
    next(tokens), next(tokens)
    assert td.get_peak_memory() - before < 4096 * WIDTH * 4  # the keys of one layer
    assert not re.search(r"^ +(copy|matmul) \[\d", writer.step.trace(td.asarray([0])).explain(), re.MULTILINE)


@pytest.mark.parametrize("top_k", [None, 1, 3, 99])
def test_draws_follow_the_tempered_distribution(top_k):
    logits = np.array([0.5, 2.0, -1.0, 1.0, 0.0], np.float32)
    kept = logits >= np.sort(logits)[::-1][:top_k].min()
    td.random.seed(0)
    draws = td.vmap(lambda row: choose(row, 2.0, top_k))(np.tile(logits, (20_000, 1)))
    shares = np.bincount(draws, minlength=5) / 20_000
    np.testing.assert_allclose(shares, softmax(np.where(kept, logits / 2, -np.inf)), atol=0.015)
    assert not shares[~kept].any()


def test_the_script_prints_the_text_and_stops_at_its_end(folder, capsys):
    tokenizer = byte_tokenizer()
    tokens = numpy_greedy(tokenizer.encode("café").ids, POSITIONS)
    run_script(generate, "café", "--model", folder, "--tokens", len(tokens))
    assert capsys.readouterr().out.rstrip("\ufffd\n") == "café" + tokenizer.decode(tokens).rstrip("\ufffd\n")
    edit_config(folder, eos_token_id=tokens[0])
    run_script(generate, "café", "--model", folder, "--tokens", len(tokens))
    assert capsys.readouterr().out == "café\n"


def test_the_seed_decides_a_sample(folder, capsys):
    texts = []
    for seed in (1, 1, 2):
        run_script(generate, "café", "--model", folder, "--tokens", 19, "--temperature", 0.8, "--seed", seed)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1] != texts[2]


def test_lora_lowers_the_loss_leaves_the_base_alone_and_merges(folder, model, tmp_path):
    training, held_out = finetune.split_text(np.array(byte_tokenizer().encode(TEXT).ids, np.int32), POSITIONS + 1)
    base = [(parameter, parameter.numpy().copy()) for parameter in model.parameters().values()]
    loss = td.jit(lambda: finetune.loss(model, td.asarray(held_out)))
    td.random.seed(0)
    before, adapters = loss().item(), add_adapters(model, 8)
    assert loss().item() == pytest.approx(before, rel=1e-6)
    finetune.train(model, adapters, training, 60, 0.03)
    assert loss().item() < before - 1
    for parameter, value in base:
        same(parameter, value)

    td.save(tmp_path / "adapters.safetensors", adapters)
    merged = load_model(str(folder))
    merge_adapters(merged, tmp_path / "adapters.safetensors")
    close(td.jit(merged)(held_out[:1, :-1]), td.jit(model)(held_out[:1, :-1]))


def test_held_out_tokens_are_not_trained_on():
    for length in (130, 131, 5000, 20_000):
        training, held_out = finetune.split_text(np.arange(length), 65)
        assert training.size and held_out.size and training.max() < held_out.min()


def test_the_generator_uses_what_the_fine_tuner_saves(folder, tmp_path, capsys):
    text, output = tmp_path / "text", tmp_path / "adapters.safetensors"
    text.write_text(TEXT, "utf-16")
    run_script(finetune, text, "--model", folder, "--output", output, "--steps", 60, "--learning-rate", 0.03)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups())
    assert after < before - 1
    assert sum(array.size for array in load_file(output).values()) == LAYERS * 8 * 4 * WIDTH
    known = []
    for options in ((), ("--adapters", output)):
        run_script(generate, "the q", "--model", folder, "--tokens", 19, *options)
        known.append(set(capsys.readouterr().out.rstrip("\n")) <= set(TEXT))
    assert known == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "prompt is empty"),
        (["x" * 24, "--tokens", 1], "too long: its 24 tokens"),
        (["x" * 5, "--tokens", 20], "24 positions"),
        (["x", "--tokens", 0], "at least 1"),
        (["x", "--top-k", 0], "at least 1"),
        (["x", "--temperature", -1], "--temperature"),
        (["x", "--temperature", "nan"], "--temperature"),
        (["x", "--tokens", 1, "--adapters", "missing.safetensors"], "missing.safetensors"),
        (["x", "--model", "./no/such/folder"], "neither a folder nor a model"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    assert message in refusal(generate, "--model", folder, *arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "not a GPT-2"),
        ({"activation_function": "relu"}, "activation_function='relu'"),
        ({"tie_word_embeddings": False}, "tie_word_embeddings"),
        ({"n_head": 5}, "impossible sizes"),
        ({"n_layer": 3}, "do not fit"),
        ({"n_embd": 32}, "do not fit"),
        ({"vocab_size": 100}, "has 256 tokens"),
    ],
)
def test_other_models_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(generate, "x", "--tokens", 1, "--model", folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_truncated_and_missing_files_are_named(folder, name):
    os.truncate(folder / name, 30)
    assert name in refusal(generate, "x", "--tokens", 1, "--model", folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(generate, "x", "--tokens", 1, "--model", folder)


def test_the_adapters_of_another_model_are_refused(folder, tmp_path):
    arguments = ("x", "--tokens", 1, "--model", folder, "--adapters")
    assert "2 layers" in refusal(generate, *arguments, folder / "model.safetensors")
    factors = {"down": np.zeros((2, 8)), "up": np.zeros((24, 2))}
    narrow = {f"h.{layer}.attn.c_attn.{name}": factors[name] for layer in range(LAYERS) for name in factors}
    save_file(narrow, tmp_path / "narrow.safetensors")
    assert "width 16" in refusal(generate, *arguments, tmp_path / "narrow.safetensors")


def test_the_fine_tuner_refuses_before_it_trains(folder, tmp_path):
    text = tmp_path / "text"
    assert "Cannot read" in refusal(finetune, text, "--model", folder)
    text.write_text(TEXT[:49])
    assert "too short: it has 49 tokens, and 50" in refusal(finetune, text, "--model", folder)
    assert "positive" in refusal(finetune, text, "--model", folder, "--rank", 0)
    for output in (text, tmp_path / "missing" / "a.safetensors", text / "a.safetensors"):
        assert "--output" in refusal(finetune, text, "--model", folder, "--output", output)


class EmptyHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(("offline", "message"), [("1", "cannot be reached"), ("0", "neither a folder nor a model")])
def test_a_hub_without_the_model_gives_one_line(tmp_path, offline, message):
    with http.server.HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        environment |= {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": offline}
        try:
            command = [sys.executable, generate.__file__, "x", "--model", "some/model"]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        finally:
            hub.shutdown()
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.peer
@pytest.mark.download
def test_the_published_model_matches_transformers():
    import torch
    from transformers import AutoTokenizer, GPT2LMHeadModel

    text = "The café by the river had been closed for years, until one morning"
    peer = GPT2LMHeadModel.from_pretrained(DEFAULT_MODEL).eval()
    prompt = AutoTokenizer.from_pretrained(DEFAULT_MODEL)(text, return_tensors="pt")
    with torch.inference_mode():
        written = peer.generate(**prompt, do_sample=False, max_new_tokens=40)
        expected = peer(written).logits[0].numpy()
    tokens, length = written[0].tolist(), prompt.input_ids.shape[1]

    model = load_model(DEFAULT_MODEL)
    assert load_tokenizer(DEFAULT_MODEL, model.config).encode(text).ids == tokens[:length]
    np.testing.assert_allclose(td.jit(model)(td.asarray([tokens]))[0], expected, rtol=0, atol=1e-3)
    np.testing.assert_allclose(cached_logits(model, tokens, length), expected[length - 1 :], rtol=0, atol=1e-3)
    assert list(Writer(model, length + 40).write(tokens[:length])) == tokens[length:]


@pytest.mark.download
def test_the_published_model_learns_a_text(tmp_path, capsys):
    text, output = tmp_path / "text", tmp_path / "adapters.safetensors"
    text.write_text(python_manual()[:3000], "utf-8")
    run_script(finetune, text, "--output", output, "--steps", 8)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups())
    assert after < before
