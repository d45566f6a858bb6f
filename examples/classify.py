"""Say what an image shows, with a pretrained ResNet-18."""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from pretrained import InputError, fetch, read_arrays, read_config, run, set_weights
from resnet import ResNet18

import treadle as td

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
#: timm's configurations do not name ImageNet's classes, and this model's does.
IMAGENET_NAMES = "microsoft/resnet-50"


class Config(NamedTuple):
    classes: int
    names: list[str] | None
    size: int
    crop: float  # how much of the shorter side is kept
    interpolation: Image.Resampling
    mean: np.ndarray
    deviation: np.ndarray


def load_config(source: str) -> Config:
    entries = read_config(source)
    if entries.get("architecture") != "resnet18":
        raise InputError(f"{source} is not timm's ResNet-18: its architecture is {entries.get('architecture')!r}.")
    try:
        given = entries["pretrained_cfg"]
        is_imagenet = entries["num_classes"] == 1000 and str(given.get("tag")).endswith("in1k")
        config = Config(
            int(entries["num_classes"]),
            entries.get("label_names") or (imagenet_names() if is_imagenet else None),
            int(given["input_size"][-1]),
            float(given["crop_pct"]),
            Image.Resampling[given["interpolation"].upper()],
            *(np.array(given[name], np.float32).reshape(3) for name in ("mean", "std")),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"The config.json of {source} does not say how to prepare an image: {error!r}.") from None
    if min(config.classes, config.size) < 1 or not 0 < config.crop <= 1:
        raise InputError(f"The config.json of {source} needs positive sizes, and a crop_pct of at most 1.")
    return config


def imagenet_names() -> list[str] | None:
    try:
        names = read_config(IMAGENET_NAMES)["id2label"]
    except InputError:
        return None
    return [names[str(number)] for number in range(len(names))]


def load_model(source: str, config: Config) -> ResNet18:
    model = ResNet18(config.classes)
    set_weights(model, read_arrays(fetch(source, "model.safetensors")), source)
    return model.eval()


def read_image(path: Path) -> Image.Image:
    """The picture, upright and in 8-bit RGB."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I;16"):  # which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGBA").convert("RGB")  # a palette with transparency cannot go straight there
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {path} as an image: {getattr(error, 'strerror', None) or error}.") from None


def prepare(image: Image.Image, config: Config) -> np.ndarray:
    """The middle of the scaled image, normalised, with the shape (3, size, size). Pixels are rounded as timm does."""
    sides = np.array(image.size)
    scaled = sides * int(config.size / config.crop) // sides.min()
    corner = np.round((scaled - config.size) / 2)
    box = np.array([corner, corner + config.size]) * sides / scaled
    square = image.resize((config.size, config.size), config.interpolation, tuple(box.flat))
    return ((np.asarray(square, np.float32) / 255 - config.mean) / config.deviation).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="a file in any format that Pillow reads")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    arguments = parser.parse_args()
    image, config = read_image(arguments.image), load_config(arguments.model)
    model = load_model(arguments.model, config)
    chances = td.nn.softmax(td.jit(model)(prepare(image, config)[None])[0]).numpy()
    names = dict(enumerate(config.names or []))
    for number in np.argsort(-chances)[:5]:
        print(f"{chances[number]:6.1%}  {names.get(number, f'class {number}')}")


if __name__ == "__main__":
    run(main)
