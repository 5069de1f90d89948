"""Compares a server's answers with Transformers' own."""

import pytest

from tests.e2e.harness.client import Answer

TOLERANCE = 2e-3


def greedy_answer(network, prompt, new_tokens):
    """Runs the whole sequence again for each token, so that no cache can be wrong."""
    import torch

    answer = Answer()
    with torch.inference_mode():
        for _ in range(new_tokens):
            ids = torch.tensor([[*prompt, *answer.tokens]])
            logits = network(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1]
            logprob, token = logits.float().log_softmax(-1).max(-1)
            answer.tokens.append(int(token))
            answer.logprobs.append(float(logprob))
    return answer


def assert_same(answer, expected, tolerance=TOLERANCE):
    assert answer.error is None, f"the request failed with {answer.status}: {answer.error}"
    assert expected.tokens, f"there is nothing to compare with: {expected.error}"
    assert answer.tokens == expected.tokens, f"tokens {answer.tokens} != {expected.tokens}"
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=tolerance), (
        f"log-probabilities {answer.logprobs} != {expected.logprobs}"
    )


def assert_matches_transformers(endpoint, model, prompts, new_tokens=8, tolerance=TOLERANCE):
    """Sends the prompts concurrently, checks tokens and log-probabilities, returns the answers."""
    answers = endpoint.generate_many(prompts, new_tokens)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, model.expected(prompt, new_tokens), tolerance)
    return answers
