"""Made-up prompts as token ids, so that neither side needs a tokenizer."""

import numpy as np

# Every model has this many tokens, and an id past the vocabulary can crash a server.
SAFE_VOCAB_SIZE = 256
MAX_LENGTH = 2**24


def random_tokens(count: int, vocab_size: int, *key: int) -> list[int]:
    """The same `key` gives the same tokens, and a shorter `count` a prefix of them."""
    return np.random.default_rng([len(key), *key]).integers(vocab_size, size=count).tolist()


def spread_lengths(mean: int, spread: float, count: int, *key: int) -> list[int]:
    """`count` lengths drawn evenly from within `spread` (a fraction) of `mean`."""
    reach = min(round(mean * spread), mean - 1)
    generator = np.random.default_rng([len(key), *key])
    return generator.integers(mean - reach, mean + reach + 1, size=count).tolist()
