"""Prefill takes a chat's earlier turns from decode."""

import pytest

from tests.e2e.harness.chats import ask, assert_nothing_is_held, flush, reusing_pair

MESSAGE = 9
matrix = pytest.mark.matrix


def pages(prefill, decode=None):
    return {
        "prefill": {"flags": ["--page-size", prefill]},
        "decode": {"flags": ["--page-size", decode or prefill]},
    }


def chat(pair, model, slack, answer_tokens=40):
    """Prefill may compute `slack` tokens beyond each new message, with its cache warm or cold."""
    history, _ = ask(pair, model, model.prompt(75), answer_tokens)
    for turn, is_cold in enumerate((False, True, False, True)):
        if is_cold:
            flush(pair.prefill)
        history, counts = ask(pair, model, history + model.prompt(MESSAGE, turn), answer_tokens)
        assert MESSAGE <= counts["computed"] <= MESSAGE + slack, (turn, counts)
        assert counts["pulled"] and bool(counts["cached"]) != is_cold, (turn, counts)
    assert_nothing_is_held(pair.prefill, pair.decode)


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "options", "slack"),
    [
        ("llama", 1, 2, pages(1), 2),
        ("llama", 3, 2, pages(16, 4), 32),
        ("deepseek_v3", 2, 1, pages(4), 8),
        ("gemma3", 1, 2, pages(1), 2),
        ("gemma3", 2, 1, pages(4), 8),
        ("gemma3", 1, 1, pages(8, 2), 16),
        ("gemma3", 1, 1, pages(1, 8), 16),
        ("qwen3_5", 2, 1, {}, 1),
    ],
)
def test_later_turns_compute_only_their_message(
    cluster, models, family, prefill_tp, decode_tp, options, slack
):
    model = models(family, **({"num_key_value_heads": 6} if prefill_tp == 3 else {}))
    chat(reusing_pair(cluster, model, prefill_tp, decode_tp, **options), model, slack)
