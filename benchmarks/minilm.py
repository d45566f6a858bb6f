"""all-MiniLM-L6-v2, a small BERT, whose embedding of a sentence is the mean of its tokens' features."""

import treadle as td
from treadle import nn

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS, EPS = 30522, 512, 384, 12, 6, 1e-12
#: The checkpoint's names, and ours.
_NAMES = {
    "embeddings.word_embeddings": "words",
    "embeddings.position_embeddings": "positions",
    "embeddings.token_type_embeddings": "kinds",
    "embeddings.LayerNorm": "norm",
    "encoder.layer": "layers",
    "attention.self.": "",
    "attention.output.dense": "mix",
    "attention.output.LayerNorm": "first_norm",
    "intermediate.dense": "up",
    "output.dense": "down",
    "output.LayerNorm": "second_norm",
}


class Layer(nn.Module):
    def __init__(self) -> None:
        self.query, self.key, self.value, self.mix = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH, EPS), nn.LayerNorm(WIDTH, EPS)

    def forward(self, x: td.Array) -> td.Array:
        q, k, v = (f(x).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2) for f in (self.query, self.key, self.value))
        x = self.first_norm(x + self.mix(nn.attention(q, k, v).swapaxes(1, 2).reshape(x.shape)))
        return self.second_norm(x + self.down(nn.gelu(self.up(x))))


class MiniLM(nn.Module):
    def __init__(self) -> None:
        self.words, self.positions, self.kinds = (nn.Embedding(n, WIDTH) for n in (VOCABULARY, POSITIONS, 2))
        self.norm, self.layers = nn.LayerNorm(WIDTH, EPS), nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def features(self, tokens: td.Array) -> td.Array:
        x = self.words(tokens) + self.positions(td.arange(tokens.shape[1])) + self.kinds(0)
        return self.layers(self.norm(x))

    def forward(self, tokens: td.Array) -> td.Array:
        return self.features(tokens).mean(1)


def load_minilm(path: str) -> MiniLM:
    model, weights = MiniLM(), td.load(path)
    for theirs, ours in _NAMES.items():
        weights = {name.replace(theirs, ours): array for name, array in weights.items()}
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model
