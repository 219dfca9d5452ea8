"""Makes the random generator of one block of a loop with `seed`."""

import hashlib
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


def block_generator(seed: int, call: int, block: int) -> np.random.Generator:
    """Return the generator of a block. Its draws must stay the same in every release."""
    return np.random.Generator(np.random.PCG64(_HashedSeed(f"{seed}/{call}/{block}")))  # type: ignore[arg-type]


class _HashedSeed(ISpawnableSeedSequence):
    """Seeds a generator with the SHAKE-128 hash of a name, which is faster than NumPy's way."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._children = 0

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        word = np.dtype(dtype)
        digest = hashlib.shake_128(self._name.encode()).digest(n_words * word.itemsize)
        return np.frombuffer(digest, word.newbyteorder("<")).astype(word)

    def spawn(self, n_children: int) -> list[Any]:
        first = self._children
        self._children += n_children
        return [_HashedSeed(f"{self._name}/{child}") for child in range(first, self._children)]
