"""A model's tokenizer and chat template, which turn a conversation into tokens."""

import time
from typing import Any, NoReturn

import jinja2
from gguf_tokenizer import gguf_tokenizer
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pretrained import InputError, fetch, has_file, is_gguf, read_config, read_tokenizer
from tokenizers import Tokenizer


def load_tokenizer(source: str, vocab_size: int) -> Tokenizer:
    return gguf_tokenizer(source, read_config(source)) if is_gguf(source) else read_tokenizer(source, vocab_size)


class Template:
    def __init__(self, source: str, vocab_size: int) -> None:
        self.source, self.tokenizer = source, load_tokenizer(source, vocab_size)
        #: The texts of the special tokens, and the tokens that end a reply.
        text, self.special, self.ends = (self._from_gguf if is_gguf(source) else self._from_files)()
        if not isinstance(text, str):
            raise InputError(f"{source} has no chat template. Choose a model that was tuned on instructions.")
        self.text = text

    def _from_gguf(self) -> tuple[Any, dict[str, str], set[int]]:
        metadata = read_config(self.source)
        found = {name: metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
        special = {f"{name}_token": self.tokenizer.id_to_token(n) for name, n in found.items() if n is not None}
        ends = {n for name, n in found.items() if name != "bos"}
        return metadata.get("tokenizer.chat_template"), special, ends

    def _from_files(self) -> tuple[Any, dict[str, str], set[int]]:
        source, entries = self.source, read_config(self.source, "tokenizer_config.json")
        text = entries.get("chat_template")
        if isinstance(text, list):
            text = {item["name"]: item["template"] for item in text}.get("default")
        if text is None and has_file(source, "chat_template.jinja"):
            text = fetch(source, "chat_template.jinja").read_text("utf-8", "replace")
        special = {name: entries[name] for name in ("bos_token", "eos_token") if entries.get(name)}
        special = {name: token["content"] if isinstance(token, dict) else token for name, token in special.items()}
        name = "generation_config.json" if has_file(source, "generation_config.json") else "config.json"
        listed = read_config(source, name).get("eos_token_id")
        ends = {
            *(listed if isinstance(listed, list) else [listed]),
            self.tokenizer.token_to_id(special.get("eos_token", "")),
        }
        return text, special, ends

    def encode(self, messages: list[dict[str, str]]) -> list[int]:
        """The tokens of these messages, and those that begin a reply."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(self.special, raise_exception=_refuse, strftime_now=time.strftime)
        try:
            text = environment.from_string(self.text).render(messages=messages, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InputError(f"The chat template of {self.source} failed: {error}") from None
        return self.tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
