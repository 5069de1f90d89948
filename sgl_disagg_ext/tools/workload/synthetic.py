"""Made-up prompts: token ids, which need no tokenizer, and words for the chat API."""

import numpy as np

# Every model has this many tokens, and an id past the vocabulary can crash a server.
SAFE_VOCAB_SIZE = 256
MAX_LENGTH = 2**24

_SENTENCES = (
    "the old man and his dog walk down a long road to see what is in that small white house by "
    "our river where people come from every city with their children for one good day of work "
    "or play but no time can make this world as new when you know how much water light food "
    "money music life they have left"
)
# Each is common enough to be one token.
_WORDS = tuple(_SENTENCES.split())


def random_tokens(count: int, vocab_size: int, *key: int) -> list[int]:
    """The same `key` gives the same tokens, and a shorter `count` a prefix of them."""
    return np.random.default_rng([len(key), *key]).integers(vocab_size, size=count).tolist()


def random_words(count: int, *key: int) -> str:
    """Text of about `count` tokens."""
    return " ".join(_WORDS[number] for number in random_tokens(count, len(_WORDS), *key))


def spread_lengths(mean: int, spread: float, count: int, *key: int) -> list[int]:
    """`count` lengths drawn evenly from within `spread` (a fraction) of `mean`."""
    reach = min(round(mean * spread), mean - 1)
    generator = np.random.default_rng([len(key), *key])
    return generator.integers(mean - reach, mean + reach + 1, size=count).tolist()
