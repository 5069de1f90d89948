"""Which loans wait for decode's step in flight."""

from types import SimpleNamespace

from sgl_disagg_ext.plugin.reuse.last_steps import LastSteps
from tests.transfer.ranks import Gate


def req(prompt, answer, finished=True):
    return SimpleNamespace(origin_input_ids=prompt, output_ids=answer, finished=lambda: finished)


def test_only_a_prompt_that_continues_an_answer_waits_and_only_until_its_step_has_ended():
    step = Gate()
    steps = LastSteps(lambda: step)

    steps.note([req([1, 2], [3, 4]), req([1], [5], finished=False), req([6], [])])

    assert steps.awaited_by([1, 2, 3, 4, 9]) == [step]
    assert [steps.awaited_by(x) for x in ([1, 2, 3], [1, 2, 3, 7, 9], [1, 5, 9])] == [[], [], []]
    steps.note([])
    assert steps.awaited_by([1, 2, 3, 4, 9]) == [step]
    step.is_open = True
    steps.note([])
    assert steps.awaited_by([1, 2, 3, 4, 9]) == []
