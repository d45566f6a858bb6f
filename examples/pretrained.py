"""The files of a pretrained model, from a folder, a GGUF file or the Hugging Face hub."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tokenizers import Tokenizer

import treadle as td

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class InputError(Exception):
    """Something that the user named cannot be used. The message says why."""


def fetch(source: str, name: str) -> Path:
    """The path of one of a model's files. It is downloaded once, unless `source` is a folder."""
    if Path(source).is_dir():
        if not (path := Path(source, name)).is_file():
            raise InputError(f"The folder {source} has no {name}.")
        return path
    try:
        kept = huggingface_hub.try_to_load_from_cache(source, name)  # which spares asking the hub for a newer one
        return Path(kept if isinstance(kept, str) else huggingface_hub.hf_hub_download(source, name))
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise InputError(f"{source} is neither a folder nor a model that you can read on the hub.") from None
    except errors.LocalEntryNotFoundError:
        raise InputError(f"{source} is not a folder, and the hub cannot be reached for its {name}.") from None
    except errors.EntryNotFoundError:
        raise InputError(f"The model {source} has no {name}.") from None
    except Exception as error:  # the client also passes on the errors of its HTTP library
        raise InputError(f"Cannot download {name} of {source}: {error}") from None


def has_file(source: str, name: str) -> bool:
    try:
        return bool(fetch(source, name))
    except InputError:
        return False


def is_gguf(source: str) -> bool:
    return source.lower().endswith(".gguf") or Path(source).is_file()


def fetch_weights(source: str) -> Path:
    """What `td.load` should be given: a GGUF file, a .safetensors file, or the index of several."""
    if is_gguf(source):
        return Path(source)
    if has_file(source, _WEIGHTS) or not has_file(source, _INDEX):
        return fetch(source, _WEIGHTS)
    for shard in set(read_config(source, _INDEX).get("weight_map", {}).values()):
        fetch(source, shard)
    return fetch(source, _INDEX)


def read_config(source: str, name: str = "config.json") -> dict[str, Any]:
    """One of a model's JSON files, or the metadata of a GGUF file."""
    if is_gguf(source):
        return _read_metadata(source)
    path = fetch(source, name)
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} is not the configuration of a model.")
    return config


def _read_metadata(source: str) -> dict[str, Any]:
    try:
        return td.load_metadata(source)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None


def read_tokenizer(source: str, vocab_size: int) -> Tokenizer:
    path = fetch(source, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises nothing narrower
        raise InputError(f"Cannot read {path}: {error}.") from None
    if (size := tokenizer.get_vocab_size()) > vocab_size:
        raise InputError(f"{path} has {size} tokens, but the model has only {vocab_size}.")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_arrays(path: Path) -> dict[str, td.Array]:
    try:
        arrays = td.load(path)
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None
    if not isinstance(arrays, dict):
        raise InputError(f"{path} holds one array, and not named weights.")
    return arrays


def set_weights(model: td.nn.Module, weights: dict[str, td.Array], source: str) -> None:
    try:
        model.load_state_dict(weights)
    except (TypeError, ValueError) as error:
        raise InputError(f"The weights of {source} do not fit its config.json. {error}") from None
    td.eval(model.state_dict())


def run(main: Callable[[], None]) -> None:
    """Run a script, and report bad input in one line."""
    huggingface_hub.logging.set_verbosity_error()  # or it warns of each retry
    sys.stdout.reconfigure(errors="replace")  # the terminal may lack some characters
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
