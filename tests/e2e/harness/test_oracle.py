"""The oracle lets rounding break a tie, and nothing more."""

from types import SimpleNamespace as Namespace

import pytest

from tests.e2e.harness import Answer, assert_matches_transformers
from tests.e2e.harness.oracle import greedy_answer


def check(tokens):
    """Token 1 is the best at every step. Token 2 ties with it, and token 3 is merely close."""
    import torch

    logits = torch.tensor([0.0, 5.0, 5.0 - 1e-5, 5.0 - 1e-3])

    def network(**_):
        return Namespace(logits=logits[None, None])

    answer = Answer(tokens, logits.log_softmax(-1)[tokens].tolist())
    model = Namespace(network=network, expected=lambda *request: greedy_answer(network, *request))
    assert_matches_transformers(Namespace(generate_many=lambda *_: [answer]), model, [[0]], 3)


def test_a_tie_may_go_either_way():
    check([1, 2, 1])


@pytest.mark.parametrize("tokens", [[1, 3, 1], [2, 1, 0], [1, 2]], ids=str)
def test_a_worse_token_or_a_missing_one_fails(tokens):
    with pytest.raises(AssertionError, match="tokens"):
        check(tokens)
