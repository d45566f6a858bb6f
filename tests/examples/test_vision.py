import json
import re
from importlib.resources import files

import classify
import numpy as np
import pytest
import train_digits
from PIL import ExifTags, Image
from pretrained import fetch
from resnet import ResNet18
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import treadle as td
from tests.support.helpers import close, same
from tests.support.scripts import edit_config, refusal, run_script

CHINA, FLOWER = (files("sklearn.datasets.images") / name for name in ("china.jpg", "flower.jpg"))
BATCH_NORM = ("running_mean", "running_var", "weight", "bias")
MEAN, DEVIATION = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
PREPARATION = {"input_size": [3, 40, 40], "crop_pct": 0.9, "interpolation": "bicubic", "mean": MEAN, "std": DEVIATION}


def resnet18(x, convolve, normalize, relu, pool, linear):
    """The network in terms of another library's ops, each of which finds its weights by name."""
    x = pool(relu(normalize("bn1", convolve("conv1", x, 2, 3))))
    for layer, block in np.ndindex(4, 2):
        name, stride = f"layer{layer + 1}.{block}", 2 if layer and not block else 1
        y = relu(normalize(f"{name}.bn1", convolve(f"{name}.conv1", x, stride, 1)))
        y = normalize(f"{name}.bn2", convolve(f"{name}.conv2", y, 1, 1))
        if stride == 2:
            x = normalize(f"{name}.downsample.1", convolve(f"{name}.downsample.0", x, 2, 0))
        x = relu(x + y)
    return linear("fc", x.mean((-2, -1)))


def numpy_logits(weights, image):
    def windows(x, size, stride, padding):
        x = np.pad(x, [(0, 0), (padding, padding), (padding, padding)])
        return np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def convolve(name, x, stride, padding):
        weight = weights[f"{name}.weight"]
        return np.tensordot(weight, windows(x, weight.shape[-1], stride, padding), ([1, 2, 3], [0, 3, 4]))

    def normalize(name, x):
        mean, variance, scale, shift = (weights[f"{name}.{part}"] for part in BATCH_NORM)
        return ((x.T - mean) / np.sqrt(variance + 1e-5) * scale + shift).T

    return resnet18(
        image.astype(np.float64),
        convolve,
        normalize,
        lambda x: np.maximum(x, 0),
        lambda x: windows(x, 3, 2, 1).max((-2, -1)),  # of numbers that are not negative, so zeros can pad them
        lambda name, x: weights[f"{name}.weight"] @ x + weights[f"{name}.bias"],
    )


def numpy_image(path, size, scaled, mean, deviation):
    """One of the two 640x427 photographs, scaled whole and then cropped."""
    width = scaled * 640 // 427
    with Image.open(path) as image:
        pixels = np.asarray(image.resize((width, scaled), Image.Resampling.BICUBIC))
    top, left = round((scaled - size) / 2), round((width - size) / 2)
    return ((pixels[top : top + size, left : left + size] / 255 - mean) / deviation).transpose(2, 0, 1)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    rng, weights = np.random.default_rng(0), {}
    for name, array in ResNet18(7).state_dict().items():
        if array.ndim > 1:
            weights[name] = rng.standard_normal(array.shape, np.float32) * (array.shape[0] / array.size) ** 0.5
        else:
            centre = name.endswith(("weight", "running_var"))
            weights[name] = np.asarray(centre + rng.uniform(-0.3, 0.3, array.shape), array.dtype)
    path = tmp_path_factory.mktemp("resnet") / "model.safetensors"
    save_file(weights, path)
    return path


@pytest.fixture
def folder(checkpoint, tmp_path):
    """A random ResNet-18 for small images, as it would be on the hub."""
    (tmp_path / checkpoint.name).symlink_to(checkpoint)
    config = {"architecture": "resnet18", "num_classes": 7, "pretrained_cfg": PREPARATION}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_the_script_ranks_the_classes_as_numpy_does(folder, checkpoint, capsys):
    config = classify.load_config(str(folder))
    image = classify.prepare(classify.read_image(FLOWER), config)
    expected = numpy_logits(load_file(checkpoint), image)
    close(td.jit(classify.load_model(str(folder), config))(image[None])[0], expected)

    run_script(classify, FLOWER, "--model", folder)
    best = np.argsort(-expected)[:5]
    chances, numbers = np.array(re.findall(r"([\d.]+)%  class (\d)", capsys.readouterr().out), float).T
    assert numbers.tolist() == best.tolist()
    np.testing.assert_allclose(chances, 100 * softmax(expected)[best], atol=0.06)


def test_an_image_is_prepared_as_the_config_says(folder):
    prepared = classify.prepare(classify.read_image(CHINA), classify.load_config(str(folder)))
    np.testing.assert_allclose(prepared, numpy_image(CHINA, 40, 44, MEAN, DEVIATION), atol=1.01 / 255 / min(DEVIATION))


def test_names_come_from_the_config_and_are_otherwise_optional(folder, monkeypatch):
    edit_config(folder, label_names=list("abcdefg"))
    assert classify.load_config(str(folder)).names == list("abcdefg")
    monkeypatch.setattr(classify, "IMAGENET_NAMES", str(folder / "missing"))
    edit_config(folder, label_names=None, num_classes=1000, pretrained_cfg=PREPARATION | {"tag": "a1_in1k"})
    assert classify.load_config(str(folder)).names is None


@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (50, 41)])
@pytest.mark.parametrize("kind", ["L", "LA", "P", "RGBA", "CMYK", "I;16"])
def test_every_kind_of_grey_is_the_same_grey(folder, kind, size):
    image = Image.new(kind, size, 102 * 257) if kind == "I;16" else Image.new("L", size, 102).convert(kind)
    image.save(folder / "grey.tiff")
    prepared = classify.prepare(classify.read_image(folder / "grey.tiff"), classify.load_config(str(folder)))
    close(prepared.T, np.broadcast_to((0.4 - np.array(MEAN)) / DEVIATION, (40, 40, 3)))


def test_a_photograph_is_turned_upright(tmp_path):
    pixels, tags = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), Image.Exif()
    tags[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(pixels).save(tmp_path / "turned.png", exif=tags)
    same(classify.read_image(tmp_path / "turned.png"), np.rot90(pixels, -1))


@pytest.mark.parametrize(
    "data", [None, b"", b"some text", FLOWER.read_bytes()[:20_000]], ids=lambda data: str(data)[:9]
)
def test_unreadable_images(folder, data):
    if data is not None:
        (folder / "image.jpg").write_bytes(data)
    assert "image.jpg as an image" in refusal(classify, folder / "image.jpg", "--model", folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "resnet50"}, "not timm's ResNet-18"),
        ({"num_classes": 8}, "do not fit"),
        ({"pretrained_cfg": {}}, "how to prepare an image"),
        ({"pretrained_cfg": PREPARATION | {"crop_pct": 0}}, "crop_pct"),
    ],
)
def test_other_models_are_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(classify, FLOWER, "--model", folder)


@pytest.mark.peer
@pytest.mark.download
def test_the_published_resnet_matches_pytorch():
    import torch
    from torch.nn import functional

    source = classify.DEFAULT_MODEL
    config = classify.load_config(source)
    images = np.stack([classify.prepare(classify.read_image(path), config) for path in (CHINA, FLOWER)])
    weights = {name: torch.tensor(array) for name, array in load_file(fetch(source, "model.safetensors")).items()}
    expected = resnet18(
        torch.tensor(images),
        lambda name, x, stride, padding: functional.conv2d(x, weights[f"{name}.weight"], None, stride, padding),
        lambda name, x: functional.batch_norm(x, *(weights[f"{name}.{part}"] for part in BATCH_NORM)),
        functional.relu,
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda name, x: functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"]),
    )
    np.testing.assert_allclose(td.jit(classify.load_model(source, config))(images), expected.numpy(), rtol=0, atol=1e-3)


@pytest.mark.download
def test_the_published_resnet_names_a_flower(capsys):
    run_script(classify, FLOWER)
    assert "daisy" in capsys.readouterr().out


def test_the_convolutional_net_learns_the_digits(capsys):
    train_digits.main()
    correct, total = map(int, re.search(r"\((\d+) of (\d+)\)", capsys.readouterr().out).groups())
    assert total == 450 and correct / total >= 0.97
