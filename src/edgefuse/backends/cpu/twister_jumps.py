"""Moves a Mersenne Twister far ahead without generating the words in between. `masks.py` calls it.

Each bit of the stream follows one linear recurrence. So with g = x^n modulo its characteristic polynomial, the state
n words on is the XOR of the states i words on, for each term x^i of g (Haramoto et al. 2008). A polynomial over GF(2)
is an integer here, with a bit for each term.
"""

import functools
from collections.abc import Sequence

import numpy as np

from edgefuse.jit.calls import Arguments, Array, Builder, Value, run, threads_if
from edgefuse.jit.mersenne_twister import STATE_WORDS, twisted

_DEGREE = 19937
_LOWER_TERMS = """
0 1189 1416 1585 1643 1870 2493 2773 3000 3227 3454 3681 3908 4135 4362 4753 5661 6337 6569 7129 7477 7525 7583 7752
7979 8206 9505 9901 9969 10128 10693 10761 10920 11089 11147 11157 11215 11321 11374 11384 11485 11611 11712 11717
11838 11881 11944 11997 12277 12335 12393 12504 12509 12620 12673 12731 12736 12789 12905 12958 12963 13137 13185
13190 13243 13301 13412 13528 13533 13639 13697 13760 13813 13866 14093 14151 14209 14320 14325 14436 14547 14552
14605 14721 14774 14779 14953 15001 15006 15059 15117 15228 15344 15349 15455 15513 15576 15629 15682 15909 15967
16025 16136 16141 16252 16363 16368 16421 16537 16590 16595 16817 16822 16875 16933 17044 17160 17271 17329 17445
17498 17725 17783 17841 17952 18068 18179 18237 18406 18633 18691 18860 19087 19314
"""  # of the characteristic polynomial, as Berlekamp-Massey finds it in the stream

# A block is one state's length of the stream. A jump takes about as long as generating 2 ** 12 of them.
_SHORTEST_JUMP_POWER = 12
SHORTEST_JUMP_BLOCKS = 1 << _SHORTEST_JUMP_POWER
_LANES = 16
_SUMS = 13  # vectors, a third of a state
_GENERATED_WORDS = -(-_DEGREE // _LANES) * _LANES


@functools.cache
def _polynomial(power: int) -> int:
    """That which jumps 2 ** power blocks."""
    if not power:
        return 1 << STATE_WORDS
    square = int(f"{_polynomial(power - 1):b}", 4)
    terms = [_DEGREE, *map(int, _LOWER_TERMS.split())]
    while excess := square >> _DEGREE:
        for term in terms:
            square ^= excess << term
    return square


@functools.cache
def _jumps(count: int) -> dict[str, np.ndarray]:
    """The terms of the shortest so many jumps, as compressed rows."""
    digits = (f"{_polynomial(_SHORTEST_JUMP_POWER + at):b}"[::-1].encode() for at in range(count))
    rows = [np.flatnonzero(np.frombuffer(each, np.uint8) == ord("1")) for each in digits]
    return {"pointers": np.cumsum([0, *map(len, rows)]), "terms": np.concatenate(rows).astype(np.int32)}


def _generate(k: Builder, stream: Array, words: int) -> None:
    with k.loop(0, words, _LANES) as at:
        (stream + at + STATE_WORDS).store(twisted(stream + at, _LANES), _LANES)


def _copy_state(k: Builder, source: Array, target: Array) -> None:
    with k.loop(0, STATE_WORDS, _LANES) as at:
        (target + at).store((source + at).load(_LANES, _LANES), _LANES)


def _jump(k: Builder, args: Arguments, state: Array, stream: Array, jump: Value) -> None:
    _copy_state(k, state, stream)
    _generate(k, stream, _GENERATED_WORDS)
    with k.loop(0, STATE_WORDS, _SUMS * _LANES) as first:
        sums = [k.variable(k.constant(0, "word").broadcast(_LANES)) for _ in range(_SUMS)]
        with k.span(args.pointers, jump) as term:
            words = stream + first + args.terms[term]
            for at, total in enumerate(sums):
                total.value ^= (words + at * _LANES).load(_LANES, _LANES)
        for at, total in enumerate(sums):
            (state + first + at * _LANES).store(total.value, _LANES)


def _advance(k: Builder, args: Arguments) -> None:
    """The last block is always generated, since a seeded state's first word has bits that follow no recurrence."""
    with k.claim(args.count) as at:
        state = args.states + at * STATE_WORDS
        stream = args.streams + at * (STATE_WORDS + _GENERATED_WORDS)
        far = (args.blocks[at] - 1).at_least(0) >> _SHORTEST_JUMP_POWER
        with k.loop(0, args.jumps) as jump, k.when(((far >> jump) & 1) > 0):
            _jump(k, args, state, stream, jump)
        _copy_state(k, state, stream)
        with k.loop(far << _SHORTEST_JUMP_POWER, args.blocks[at]):
            _generate(k, stream, STATE_WORDS)
            _copy_state(k, stream + STATE_WORDS, stream)
        _copy_state(k, stream, state)


def advanced(words: np.ndarray, blocks: Sequence[int]) -> np.ndarray:
    """A row for each number of blocks, with the state that lies so far ahead of `words`. Raises CompileError."""
    states = np.tile(words.astype(np.uint32), (len(blocks), 1))
    if any(blocks):
        jumps = max(1, (max(blocks) >> _SHORTEST_JUMP_POWER).bit_length())
        run(
            _advance,
            threads=threads_if(len(blocks) > 2),
            states=states,
            streams=np.empty((len(blocks), STATE_WORDS + _GENERATED_WORDS), np.uint32),
            blocks=np.array(blocks, np.int64),
            count=len(blocks),
            jumps=jumps,
            pointers=_jumps(jumps)["pointers"],
            terms=_jumps(jumps)["terms"],
        )
    return states
