"""Rearranging the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu.llvm.values import Value


def joined(first: Value, second: Value) -> Value:
    """The lanes of one value and then those of another, which has as many."""
    if first.lanes == 1:
        first, second = first.spread(2), second.spread(2)
        return first.shuffle(second, (0, 2))
    return first.shuffle(second, range(2 * first.lanes))


def from_lanes(scalars: Sequence[Value]) -> Value:
    """A vector with one of these in each lane."""
    if len(scalars[0].parts) > 1:
        return Value.of_parts(*map(from_lanes, zip(*(x.parts for x in scalars))))
    vector = scalars[0].spread(len(scalars))
    for lane, x in enumerate(scalars[1:], 1):
        vector = vector.emit(f"insertelement {vector}, {x}, i64 {lane}")
    return vector


def zipped(vectors: Sequence[Value]) -> Value:
    """A power of two of vectors as one, with the lanes of each in turn."""
    if len(vectors) > 2:
        vectors = [zipped(vectors[::2]), zipped(vectors[1::2])]
    first, last, count = vectors[0], vectors[-1], len(vectors)
    lanes = [lane // count + lane % count * first.lanes for lane in range(count * first.lanes)]
    return first.shuffle(last, lanes) if count > 1 else first


def zipped_by_blocks(first: Value, second: Value) -> list[Value]:
    """Two vectors zipped into two others. Shuffles within 16 bytes are the quickest, so only whole blocks move far."""
    lanes, block = first.lanes, min(16 // first.dtype.itemsize, first.lanes)
    low, high = (
        first.shuffle(second, [n - n % block + n % block // 2 + half + n % 2 * lanes for n in range(lanes)])
        for half in (0, block // 2)
    )
    order = [n // block // 2 * block + n % block + n // block % 2 * lanes for n in range(2 * lanes)]
    return [low.shuffle(high, order[:lanes]), low.shuffle(high, order[lanes:])]


def interleaved(vectors: Sequence[Value]) -> list[Value]:
    """Interleave the vectors into as many others: the first lane of each, then the second lane of each, and so on."""
    count, lanes, mixed = len(vectors), vectors[0].lanes, []
    for start in range(0, count * lanes, lanes):
        sources = [divmod(position, count) for position in range(start, start + lanes)]
        vector = vectors[0].shuffle(vectors[1], [lane + lanes * (part == 1) for lane, part in sources])
        for number in range(2, count):
            chosen = [lanes + lane if part == number else own for own, (lane, part) in enumerate(sources)]
            vector = vector.shuffle(vectors[number], chosen)
        mixed.append(vector)
    return mixed


def transposed(lines: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping the off-diagonal blocks of each size in turn."""
    count, lines = len(lines), list(lines)
    for distance in (1 << bit for bit in range(count.bit_length() - 1)):
        upper = [j + count - distance if j & distance else j for j in range(count)]
        lower = [j + count if j & distance else j + distance for j in range(count)]
        for i in (i for i in range(count) if not i & distance):
            first, second = lines[i], lines[i + distance]
            lines[i], lines[i + distance] = first.shuffle(second, upper), first.shuffle(second, lower)
    return lines
