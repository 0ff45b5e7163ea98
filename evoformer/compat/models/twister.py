"""Moves torch's generator on by any number of draws, in a tenth of a second.

A Mersenne Twister is linear over bits. So its words n places on are a sum of its next 19,937
windows, whose terms are those of t^n modulo its characteristic polynomial (Haramoto et al., 2008).
"""

import functools

import numpy as np
import torch
from numpy.typing import NDArray

_WORDS, _DEGREE = 624, 19937
# In torch's state: the seed, how many words are left plus one, the next word's place, the words.
_LEFT, _NEXT, _FIRST_WORD = 2, 2, 3  # the first as an int32, and the others as uint64s
_TRIAL_DRAWS = 20_011


def advance(generator: torch.Generator, draws: int) -> None:
    """As if it had filled so many float32s with `uniform_`."""
    state = generator.get_state()
    halves, fields = state.numpy().view(np.int32), state.numpy().view(np.uint64)
    words = fields[_FIRST_WORD : _FIRST_WORD + _WORDS]
    blocks, last = divmod(_WORDS - int(halves[_LEFT]) + draws, _WORDS)
    if blocks:
        # The first word of a block is only partly in the state, so sums start from the second.
        following = _sequence(words.astype(np.uint32), _DEGREE + _WORDS)[1:]
        windows = np.lib.stride_tricks.sliding_window_view(following, _WORDS)
        words[:] = np.bitwise_xor.reduce(windows[_terms(_power(blocks * _WORDS - 1))])
    if draws:
        halves[_LEFT], fields[_NEXT] = _WORDS - last, last + 1
        generator.set_state(state)


@functools.cache
def is_torchs() -> bool:
    """Whether this version of torch draws, and keeps its state, as `advance` expects."""
    drawing, jumping = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    torch.empty(_TRIAL_DRAWS, dtype=torch.float32, device="cpu").uniform_(generator=drawing)
    try:
        advance(jumping, _TRIAL_DRAWS)
    except (RuntimeError, ValueError):
        return False
    return torch.equal(drawing.get_state(), jumping.get_state())


def _sequence(block: NDArray[np.uint32], length: int) -> NDArray[np.uint32]:
    """That block of words, and those that follow it."""
    twister, blocks = np.random.MT19937(0), [block]
    twister.state = {"bit_generator": "MT19937", "state": {"key": block, "pos": _WORDS}}
    while len(blocks) * _WORDS < length:
        twister.random_raw(_WORDS, output=False)
        blocks.append(twister.state["state"]["key"])
    return np.concatenate(blocks)


def _power(exponent: int) -> int:
    """Of t, modulo the polynomial. An int's bits are the coefficients."""
    lower, power = _lower_terms(), 1
    for bit in f"{exponent:b}":
        power = int(f"{power:b}", 4) << int(bit)  # squaring spreads the bits
        while high := power >> _DEGREE:
            power ^= high << _DEGREE
            for term in lower:
                power ^= high << term
    return power


@functools.cache
def _lower_terms() -> list[int]:
    """Of the characteristic polynomial, by Berlekamp-Massey on one bit of each word."""
    bits = _sequence(np.random.MT19937(0).state["state"]["key"], 2 * _DEGREE + 1)[1:] & 1
    connection, earlier, length, gap, history = 1, 1, 0, 1, 0
    for index, bit in enumerate(bits[: 2 * _DEGREE].tolist()):
        history = history << 1 | bit
        if (history & connection).bit_count() & 1:
            corrected = connection ^ earlier << gap
            if 2 * length <= index:
                earlier, length, gap = connection, index + 1 - length, 0
            connection = corrected
        gap += 1
    return [_DEGREE - term for term in _terms(connection) if term]


def _terms(polynomial: int) -> list[int]:
    return [index for index, bit in enumerate(f"{polynomial:b}"[::-1]) if bit == "1"]
