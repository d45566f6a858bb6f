"""Three kernels: a tiled matrix product with an activation, softmax, and flash attention."""

import functools

import treadle as td
from treadle import kernel as tk


@functools.partial(td.jit, static_argnames=("activation", "tile", "interpret"))
def matmul(x, y, activation=td.nn.relu, tile=(256, 512, 512), interpret=False):
    """`activation(x @ y)`. The last axis of the grid runs along the sum, and so revisits a tile of the result."""
    (m, k), (_, n), (rows, columns, depth) = x.shape, y.shape, tile

    def body(x_ref, y_ref, o_ref, total):
        @tk.when(tk.program_id(2) == 0)
        def _():
            total[...] = 0

        total += x_ref[...] @ y_ref[...]

        @tk.when(tk.program_id(2) == tk.num_programs(2) - 1)
        def _():
            o_ref[...] = activation(total[...])

    return tk.call(
        body,
        td.ShapeDtype((m, n), x.dtype),
        grid=(tk.cdiv(m, rows), tk.cdiv(n, columns), tk.cdiv(k, depth)),
        in_specs=[
            tk.BlockSpec((rows, depth), lambda i, j, k: (i, k)),
            tk.BlockSpec((depth, columns), lambda i, j, k: (k, j)),
        ],
        out_specs=tk.BlockSpec((rows, columns), lambda i, j, k: (i, j)),
        scratch_shapes=[td.ShapeDtype((rows, columns), x.dtype)],
        interpret=interpret,
    )(x, y)


@functools.partial(td.jit, static_argnames=("rows", "interpret"))
def softmax(x, rows=8, interpret=False):
    """Along the last axis of a matrix, a few rows at a time."""

    def body(x_ref, o_ref):
        weights = td.exp(x_ref[...] - x_ref[...].max(1, keepdims=True))
        o_ref[...] = weights / weights.sum(1, keepdims=True)

    spec = tk.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    return tk.call(body, x, grid=tk.cdiv(len(x), rows), in_specs=[spec], out_specs=spec, interpret=interpret)(x)


@functools.partial(td.jit, static_argnames=("causal", "tile", "interpret"))
def flash_attention(q, k, v, causal=False, tile=(192, 256), interpret=False):
    """Attention on `(batch, heads, seq, dim)`, which never holds more than one tile of the scores.

    Each row keeps its largest score so far, and rescales what it has summed when that grows.
    """
    (queries, dim), keys, (rows, columns) = q.shape[-2:], k.shape[-2], tile

    def body(q_ref, k_ref, v_ref, o_ref, peak, mass, total):
        i, j = tk.program_id(0), tk.program_id(1)

        @tk.when(j == 0)
        def _():
            peak[...], mass[...], total[...] = -1e30, 0, 0

        last_visible = i * rows + td.arange(rows)[:, None] + (keys - queries)

        @tk.when(j * columns <= last_visible[-1, 0] if causal else True)
        def _():
            scores, key = (q_ref[...] * dim**-0.5) @ k_ref[...].T, j * columns + td.arange(columns)
            if causal or keys % columns:  # the keys past the end read as zero, and must have no weight
                scores = td.where(key <= (td.minimum(last_visible, keys - 1) if causal else keys - 1), scores, -td.inf)
            new_peak = td.stop_gradient(td.maximum(peak, scores.max(1, keepdims=True)))
            weights, decay = td.exp(scores - new_peak), td.exp(peak - new_peak)
            mass[...] = mass * decay + weights.sum(1, keepdims=True)
            total[...] = total * decay + weights @ v_ref[...]
            peak[...] = new_peak

        @tk.when(j == tk.num_programs(1) - 1)
        def _():
            o_ref[...] = total / td.where(mass == 0, 1, mass)

    def tiles(size, width, axis):
        return tk.BlockSpec((size, width), lambda *ids: (ids[axis], 0))

    one_head = tk.call(
        body,
        td.ShapeDtype((queries, v.shape[-1]), q.dtype),
        grid=(tk.cdiv(queries, rows), tk.cdiv(keys, columns)),
        in_specs=[tiles(rows, dim, 0), tiles(columns, dim, 1), tiles(columns, v.shape[-1], 1)],
        out_specs=tiles(rows, v.shape[-1], 0),
        scratch_shapes=[td.ShapeDtype((rows, width), q.dtype) for width in (1, 1, v.shape[-1])],
        interpret=interpret,
    )
    return td.vmap(td.vmap(one_head))(q, k, v)


if __name__ == "__main__":
    a, b, q = td.random.normal((500, 700)), td.random.normal((700, 300)), td.random.normal((1, 4, 1000, 64))
    for name, own, built_in in (
        ("matmul", matmul(a, b), td.nn.relu(a @ b)),
        ("softmax", softmax(a), td.nn.softmax(a)),
        ("attention", flash_attention(q, q, q, causal=True), td.nn.attention(q, q, q, causal=True)),
    ):
        print(f"{name} differs from the built-in by at most {abs(own - built_in).max():.1e}")
