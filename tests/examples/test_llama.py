import io
import itertools
import json
import os
import re

import chat
import finetune
import gguf
import numpy as np
import pytest
from chat import Decoder
from gguf_files import write_gguf
from gguf_tokenizer import gguf_tokenizer
from llama import Cache
from llama_files import DEFAULT_MODEL, load_model
from lora import attach_adapters
from pretrained import fetch
from safetensors.numpy import save_file
from sampling import choose
from scipy.special import expit, log_softmax, softmax
from templates import Template
from tokenizers import Tokenizer

import treadle as td
from tests.examples.test_gpt2 import TEXT, byte_tokenizer
from tests.support.helpers import close, compiled_modules, normal
from tests.support.scripts import edit_config, refusal, run_script
from treadle.demo.corpus import python_manual

VOCABULARY, WIDTH, HEADS, KEY_HEADS, LAYERS, END = 257, 64, 4, 2, 2, 256
HEAD = WIDTH // HEADS
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "eos_token_id": END,
}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
TOKENS = np.random.default_rng(0).integers(END, size=700).tolist()


def random_weights(family):
    """Here Llama has a head of its own, and Qwen2 has biases."""
    keys = KEY_HEADS * HEAD
    of_layer = {
        "self_attn.q_proj": (WIDTH, WIDTH),
        "self_attn.k_proj": (keys, WIDTH),
        "self_attn.v_proj": (keys, WIDTH),
    }
    biases = {f"{name}.bias": shape[:1] for name, shape in of_layer.items() if family == "qwen2"}
    of_layer |= {"self_attn.o_proj": (WIDTH, WIDTH), "mlp.down_proj": (WIDTH, 96)}
    of_layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (96, WIDTH))
    of_layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (WIDTH,))
    of_layer = {f"{name}.weight": shape for name, shape in of_layer.items()} | biases
    shapes = {f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in of_layer.items()}
    shapes |= {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    shapes |= {"lm_head.weight": (VOCABULARY, WIDTH)} if family == "llama" else {}
    return {name: ("norm" in name) + 0.15 * normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}


def numpy_logits(weights, tokens):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def rotated(x):
        z = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * np.exp(1j * angles)
        return np.concatenate([z.real, z.imag], -1)

    length, x = len(tokens), weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    angles = np.arange(length)[:, None] / 500 ** (np.arange(0, HEAD, 2) / HEAD)
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        y = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{n}_proj", y).reshape(length, -1, HEAD).swapaxes(0, 1) for n in "qkv")
        k, v = (np.repeat(z, HEADS // KEY_HEADS, 0) for z in (rotated(k), v))
        scores = np.where(np.tri(length), rotated(q) @ k.mT / np.sqrt(HEAD), -np.inf)
        x = x + linear(f"{layer}.self_attn.o_proj", np.hstack(softmax(scores, -1) @ v))
        gate, up = (
            linear(f"{layer}.mlp.{n}_proj", norm(f"{layer}.post_attention_layernorm", x)) for n in ("gate", "up")
        )
        x = x + linear(f"{layer}.mlp.down_proj", gate * expit(gate) * up)
    return linear("lm_head" if "lm_head.weight" in weights else "model.embed_tokens", norm("model.norm", x))


def numpy_greedy(weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(numpy_logits(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def tokenizer():
    found = byte_tokenizer()
    found.add_special_tokens(["<end>"])
    return found


@pytest.fixture
def family():
    return "llama"


@pytest.fixture
def weights(family):
    return random_weights(family)


@pytest.fixture
def folder(tmp_path, family, weights):
    """A tiny random model, as it would be on the hub."""
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": family}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}))
    save_file(weights, folder / "model.safetensors")
    tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def as_gguf(folder, kind="F32"):
    write_gguf(folder, path := folder / f"{kind}.gguf", gguf.GGMLQuantizationType[kind], "gpt-2")
    return str(path)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_logits_match_numpy_from_a_folder_from_shards_and_from_gguf(folder, weights):
    expected, sources = numpy_logits(weights, TOKENS[:20]), [str(folder), as_gguf(folder)]
    models = list(map(load_model, sources))
    (folder / "model.safetensors").unlink()
    places = {name: f"part{n % 2}.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for model in (*models, load_model(str(folder))):
        close(td.jit(model)(np.int32([TOKENS[:20]]))[0], expected)


@pytest.mark.parametrize(("bits", "kind"), [(16, "F16"), (8, "Q8_0"), (4, "Q4_0")])
def test_narrow_weights_stay_narrow(folder, weights, bits, kind):
    def in_the_file(w):
        return gguf.dequantize(gguf.quantize(w, own := gguf.GGMLQuantizationType[kind]), own)

    def converted(w):
        return w.astype(np.float16) if bits == 16 else td.dequantize(td.quantize(w, bits=8 if len(w) > 96 else bits))

    for source, rounded in ((str(folder), converted), (as_gguf(folder, kind), in_the_file)):
        model = load_model(source, bits if source == str(folder) else None, activation_bits=None)
        assert model.layers[1].mlp.up_proj.weight.nbytes <= 96 * WIDTH * (bits + 0.5) / 8
        values = {name: np.asarray(rounded(w)) if w.ndim == 2 else w for name, w in weights.items()}
        close(td.jit(model)(np.int32([TOKENS[:20]]))[0], numpy_logits(values, TOKENS[:20]))


def test_rows_of_a_batch_have_lengths_of_their_own(folder, weights):
    prompts, decoder = (
        [TOKENS[:1], TOKENS[1:20], TOKENS[5:10]],
        Decoder(load_model(str(folder)), 3, 24, dtype=td.float32),
    )
    assert np.transpose(list(decoder.write(prompts))).tolist() == [numpy_greedy(weights, row, 5) for row in prompts]


def test_one_compilation_serves_every_prompt_and_what_is_shared_is_read_once(folder, weights):
    decoder = Decoder(load_model(str(folder)), 1, 701, dtype=td.float32)
    next(decoder.write([TOKENS[-3:]]))
    modules = compiled_modules()
    for length in (1, 2, 17, 18, 100, 700, 40):
        assert next(decoder.write([TOKENS[:length]])) == numpy_greedy(weights, TOKENS[:length], 1)
    assert compiled_modules() == modules
    for function in (decoder.read, decoder.step):
        assert function.cache_info().traces == function.cache_info().compiles == 1
    decoder.read = None
    assert next(decoder.write([TOKENS[:30]])) == numpy_greedy(weights, TOKENS[:30], 1)


def test_a_token_copies_no_weight_and_no_cache(folder):
    tokens = Decoder(load_model(str(folder), 4), 2, 2048).write([TOKENS[:5], TOKENS[:9]])
    next(tokens), next(tokens)
    td.reset_peak_memory()
    before = td.get_active_memory()
    next(tokens), next(tokens)
    assert td.get_peak_memory() - before < 2048 * KEY_HEADS * HEAD  # a quarter of one layer's keys


@pytest.mark.parametrize(("top_k", "top_p", "count"), [(None, 0.3, 1), (None, 0.7, 3), (None, 0.99, 5), (2, 0.7, 2)])
def test_top_p_keeps_the_fewest_tokens_that_reach_it(top_k, top_p, count):
    logits = np.log(np.float32([0.15, 0.4, 0.05, 0.28, 0.12]))
    kept = logits >= np.sort(logits)[-count]
    td.random.seed(0)
    draws = td.vmap(lambda row: choose(row, 1.0, top_k, top_p))(np.tile(logits, (20_000, 1)))
    shares = np.bincount(draws, minlength=5) / 20_000
    np.testing.assert_allclose(shares, softmax(np.where(kept, logits, -np.inf)), atol=0.015)
    assert not shares[~kept].any()


def test_the_script_follows_the_template_and_remembers_the_conversation(folder, weights, capsys, monkeypatch):
    text, replies = "s:Be brief.<end>", []
    for question in ("café?", "Why?"):
        tokens = numpy_greedy(weights, tokenizer().encode(text := f"{text}u:{question}<end>a:").ids, 6)
        replies.append(tokenizer().decode(tokens).rstrip("\ufffd"))
        text += f"{replies[-1]}<end>"
    for source in (folder, as_gguf(folder)):
        monkeypatch.setattr("sys.stdin", io.StringIO("café?\n\nWhy?\n"))
        run_script(chat, "--model", source, "--bits", 32, "--tokens", 6, "--system", "Be brief.")
        printed = capsys.readouterr()
        assert printed.out == "".join(f"{reply}\n" for reply in replies)
        assert printed.err.count("tokens a second") == 2


def test_a_reply_stops_at_its_end_or_at_the_context(folder, weights, capsys):
    run_script(chat, "x", "--model", folder, "--context", 8)
    assert "the context is full" in capsys.readouterr().err
    (first,) = numpy_greedy(weights, tokenizer().encode("u:x<end>a:").ids, 1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, first]}))
    run_script(chat, "x", "--model", folder)
    assert capsys.readouterr().out == "\n"


def test_lora_trains_beside_4_bit_weights_and_the_chat_uses_it(folder, tmp_path, capsys):
    text, output, model = tmp_path / "text", tmp_path / "adapters.safetensors", ("--model", folder, "--bits", 4)
    text.write_text(TEXT)
    run_script(finetune, text, *model, "--output", output, "--steps", 60, "--learning-rate", 0.03)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", capsys.readouterr().out).groups())
    assert after < before - 2
    tuned = load_model(str(folder), 4)
    attach_adapters(tuned, output)
    _, held_out = finetune.split_text(np.int32(tokenizer().encode(TEXT).ids), finetune.CONTEXT + 1)
    assert finetune.loss(tuned, td.asarray(held_out)).item() == pytest.approx(after, abs=0.01)
    replies = []
    for options in ((), ("--adapters", output)):
        run_script(chat, "the q", *model, "--tokens", 12, *options)
        replies.append(capsys.readouterr().out)
    assert replies[0] != replies[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "prompt is empty"),
        (["x" * 20, "--context", 20], "too long by 6 tokens: it has 25"),
        (["x", "--context", 4096], "2,048 positions"),
        (["x", "--top-p", 0], "--top-p"),
        (["x", "--adapters", "missing.safetensors"], "missing.safetensors"),
        (["x", "--model", "missing.gguf"], "missing.gguf"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    assert message in refusal(chat, "--model", folder, *arguments)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "not of the Llama family"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "'yarn'"),
        ({"rms_norm_eps": None}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "impossible sizes"),
        ({"num_hidden_layers": 3}, "do not fit"),
        ({"intermediate_size": 64}, "do not fit"),
    ],
)
def test_other_models_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(chat, "x", "--model", folder, "--bits", 8)


def test_bad_files_are_named(folder, weights):
    path = as_gguf(folder, "Q4_0")
    os.truncate(path, os.path.getsize(path) - 100)
    assert re.search(r"truncated: '[\w.]+\.weight' ends", refusal(chat, "x", "--model", path))
    assert "JSON" in refusal(chat, "x", "--model", folder / "config.json")
    weights["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    save_file(weights, folder / "model.safetensors")
    assert "layers.1.mlp.up_proj.weight holds NaN" in refusal(chat, "x", "--model", folder)
    (folder / "tokenizer_config.json").write_text("{}")
    assert "no chat template" in refusal(chat, "x", "--model", folder)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    assert "Roles must alternate" in refusal(chat, "x", "--model", folder)


def test_a_sentencepiece_vocabulary_merges_by_score_and_falls_back_on_bytes():
    scores = {"<s>": 0, "<0xC3>": 0, "<0xA9>": 0, "▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    entries = {"model": "llama", "tokens": list(scores), "scores": list(scores.values()), "token_type": [3, 6, 6]}
    found = gguf_tokenizer("model.gguf", {f"tokenizer.ggml.{name}": value for name, value in entries.items()})
    encoded = found.encode("<s>abc abé")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert found.decode(encoded.ids) == "abc abé"


@pytest.mark.peer
@pytest.mark.parametrize(
    ("family", "rope"),
    [
        ("qwen2", {"rope_type": "linear", "factor": 4.0}),
        (
            "llama",
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        ),
    ],
)
def test_each_family_and_scaled_positions_match_transformers(folder, family, rope):
    import torch
    from transformers import AutoModelForCausalLM

    edit_config(folder, rope_scaling=rope, tie_word_embeddings=family == "qwen2")
    with torch.inference_mode():
        (peer := AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(saved := folder / "saved")
        expected = peer(torch.tensor([TOKENS[:100]])).logits.numpy()
    for source in (folder, saved):
        close(td.jit(load_model(str(source)))(np.int32([TOKENS[:100]])), expected)


@pytest.mark.peer
@pytest.mark.download
def test_the_published_model_matches_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = [{"role": "user", "content": "Why did the café by the river close in 1984?"}]
    peer = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(DEFAULT_MODEL).apply_chat_template(messages, add_generation_prompt=True)
    with torch.inference_mode():
        written = peer.generate(torch.tensor([prompt.input_ids]), do_sample=False, max_new_tokens=20)
        expected, tokens = peer(written).logits[0].numpy(), written[0].tolist()
    length, model = len(prompt.input_ids), load_model(DEFAULT_MODEL, 32)
    assert Template(DEFAULT_MODEL, model.config.vocab_size).encode(messages) == tokens[:length]
    caches = [Cache(model.config, 1, 100, td.float32) for _ in model.layers]
    np.testing.assert_allclose(td.jit(lambda x: model(x, caches))(np.int32([tokens]))[0], expected, rtol=0, atol=1e-3)
    replies = Decoder(model, 1, len(tokens), dtype=td.float32).write([tokens[:length]])
    assert list(itertools.chain(*replies)) == tokens[length:]


@pytest.mark.download
def test_the_published_model_keeps_its_tokens_and_its_perplexity_in_8_bits(tmp_path):
    fetch(DEFAULT_MODEL, "tokenizer_config.json")
    wide, vocabulary = load_model(DEFAULT_MODEL, 32), fetch(DEFAULT_MODEL, "tokenizer.json")
    write_gguf(vocabulary.parent, path := tmp_path / "model.gguf", gguf.GGMLQuantizationType.Q8_0)
    text = python_manual()[:5000] + "<|im_end|>é 12345"
    tokens = Tokenizer.from_file(str(vocabulary)).encode(text).ids
    assert Template(str(path), wide.config.vocab_size).tokenizer.encode(text).ids == tokens
    window = np.int32([tokens[:512]])
    exact, *rounded = (
        np.exp(-log_softmax(td.jit(model)(window)[0].numpy(), -1)[range(511), tokens[1:512]].mean())
        for model in (wide, load_model(DEFAULT_MODEL, 8), load_model(str(path)))
    )
    assert rounded == pytest.approx([exact] * 2, rel=0.02)
