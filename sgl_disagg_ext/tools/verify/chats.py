"""The chats that a verification holds: a prompt, and the user's message in each later turn."""

from dataclasses import dataclass

from sgl_disagg_ext.tools.workload.prompts import Content, Prompt
from sgl_disagg_ext.tools.workload.synthetic import random_tokens
from sgl_disagg_ext.tools.workload.turns import check_continuable, is_token_ids

MESSAGE_TOKENS = 16

# They can follow any answer. After random words, too many tokens would be equally likely to judge.
_FOLLOW_UPS = (
    "Explain that in more detail.",
    "Now say the same in other words.",
    "Give an example of that.",
    "Sum up all that you have said.",
)


@dataclass(frozen=True)
class Chat:
    prompt: Prompt
    messages: list[Content]

    @property
    def turns(self) -> int:
        return 1 + len(self.messages)


def make_chats(prompts: list[Prompt], turns: int, vocab_size: int, seed: int) -> list[Chat]:
    if turns > 1:
        check_continuable(prompts)

    def message(index: int, turn: int) -> Content:
        if is_token_ids(prompts[index].content):
            return random_tokens(MESSAGE_TOKENS, vocab_size, seed, index, turn)
        return _FOLLOW_UPS[turn % len(_FOLLOW_UPS)]

    return [
        Chat(prompt, [message(index, turn) for turn in range(turns - 1)])
        for index, prompt in enumerate(prompts)
    ]


def name_turn(origin: str, turn: int, turns: int) -> str:
    return f"{origin}, turn {turn + 1}" if turns > 1 else origin
