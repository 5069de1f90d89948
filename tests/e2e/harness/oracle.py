"""Compares a server's answers with Transformers' own."""

import pytest

from tests.e2e.harness.client import Answer

TOLERANCE = 2e-3
# Rounding decides between tokens this close, and it varies with the batch and the device.
TIE = 5e-4


def greedy_answer(network, prompt, new_tokens, preferred=(), tie=0.0):
    """Runs the whole sequence again for each token, so that no cache can be wrong.

    A step's `preferred` token wins if its log-probability is within `tie` of the best.
    """
    import torch

    answer = Answer()
    with torch.inference_mode():
        for step in range(new_tokens):
            ids = torch.tensor([[*prompt, *answer.tokens]])
            logits = network(input_ids=ids, use_cache=False, logits_to_keep=1).logits[0, -1]
            logprobs = logits.float().log_softmax(-1)
            token = int(logprobs.argmax())
            if step < len(preferred) and logprobs[token] - logprobs[preferred[step]] <= tie:
                token = preferred[step]
            answer.tokens.append(token)
            answer.logprobs.append(float(logprobs[token]))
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
        expected = model.expected(prompt, new_tokens)
        if answer.tokens != expected.tokens:
            expected = greedy_answer(model.network, prompt, new_tokens, answer.tokens, TIE)
        assert_same(answer, expected, tolerance)
    return answers
