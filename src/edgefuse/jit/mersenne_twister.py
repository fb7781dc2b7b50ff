"""The steps of the Mersenne Twister on vectors of words. Torch's generator and Python's `random` are both this one."""

from edgefuse.jit.calls import Array, Value

STATE_WORDS = 624
_LAG = 397  # word i + 624 of the stream comes from words i, i + 1 and i + 397


def twisted(words: Array, lanes: int) -> Value:
    """So many words of the stream, one state's length after the first of `words`."""
    first, second, far = ((words + step).load(lanes, lanes) for step in (0, 1, _LAG))
    joined = (first & 0x80000000) | (second & 0x7FFFFFFF)
    return far ^ joined.unsigned_shift(1) ^ (((second << 31) >> 31) & 0x9908B0DF)


def tempered(word: Value) -> Value:
    word = word ^ word.unsigned_shift(11)
    word = word ^ ((word << 7) & 0x9D2C5680)
    word = word ^ ((word << 15) & 0xEFC60000)
    return word ^ word.unsigned_shift(18)
