"""Published architectures in PyTorch, each with inputs of an ordinary size, for the importers' tests and benchmark."""

import torch
import transformers


def _tokens(*shape: int) -> torch.Tensor:
    return torch.randint(1000, 2000, shape)


#: The name on the hub, the class, and the keyword arguments of a call, given the size of a batch.
MODELS = {
    "ResNet-50": (
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        lambda n: {"pixel_values": torch.randn(n, 3, 224, 224)},
    ),
    "ViT": (
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        lambda n: {"pixel_values": torch.randn(n, 3, 224, 224)},
    ),
    "BERT": (
        "google-bert/bert-base-uncased",
        "AutoModel",
        lambda n: {"input_ids": _tokens(n, 96), "attention_mask": (torch.arange(96) < 90).long().repeat(n, 1)},
    ),
    "T5": (
        "google-t5/t5-small",
        "AutoModelForSeq2SeqLM",
        lambda n: {"input_ids": _tokens(n, 96), "decoder_input_ids": _tokens(n, 32)},
    ),
    "Whisper": (
        "openai/whisper-tiny",
        "AutoModelForSpeechSeq2Seq",
        lambda n: {"input_features": torch.randn(n, 80, 3000), "decoder_input_ids": _tokens(n, 32)},
    ),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", lambda n: {"input_ids": _tokens(n, 96)}),
}


def load(name: str, batch: int = 1) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The model in float32 and in evaluation mode, with no KV cache, and its inputs."""
    source, kind, inputs = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(source, dtype=torch.float32).eval()
    for part in filter(lambda part: hasattr(part, "config"), model.modules()):
        part.config.use_cache = False
    torch.manual_seed(0)
    return model, inputs(batch)
