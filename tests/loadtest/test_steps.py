import numpy as np
import pytest

from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.steps import plan_steps, rehearsal_step


def prompts(step):
    return [tuple(request.body()["input_ids"]) for request in step.requests]


def test_arrivals_are_poisson_at_the_rate():
    (step,) = plan_steps(Scenario(rate=[20], requests=5000))
    gaps = np.diff([request.due for request in step.requests])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.05, 0.05), rel=0.1)


def test_a_sweep_repeats_lengths_but_not_tokens():
    scenario = Scenario(
        concurrency=[1, 2], requests=50, input_len=40, length_spread=0.5, shared_prefix=10
    )
    first, second = map(prompts, plan_steps(scenario))
    lengths = list(map(len, first))
    assert lengths == list(map(len, second))
    assert 20 <= min(lengths) < max(lengths) <= 60
    assert len({prompt[:10] for prompt in first + second}) == 2
    assert len(set(first + second)) == 100
    assert first == prompts(plan_steps(scenario)[0])


def test_token_ids_stay_inside_the_vocabulary():
    (step,) = plan_steps(Scenario(requests=5, vocab_size=3))
    assert set().union(*prompts(step)) == {0, 1, 2}


def test_a_short_prompt_file_repeats(tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\n")
    (step,) = plan_steps(Scenario(prompts=str(tmp_path / "p.txt"), requests=3))
    assert [request.body()["text"] for request in step.requests] == ["a", "b", "a"]


def test_a_trace_is_scaled_in_time_and_length(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text(
        '{"timestamp": 5000, "input_length": 1000, "output_length": 1}\n'
        '{"timestamp": 9000, "input_length": 9000, "output_length": 40}\n'
    )
    scales = {"time_scale": 0.5, "input_scale": 0.1, "output_scale": 0.25, "max_input_len": 300}
    (step,) = plan_steps(Scenario(trace=str(path), **scales))
    assert [request.due for request in step.requests] == [0, 2]
    assert list(map(len, prompts(step))) == [100, 300]
    assert [r.body()["sampling_params"]["max_new_tokens"] for r in step.requests] == [1, 10]


def test_the_warm_up_of_a_paced_load_neither_waits_nor_floods():
    step = rehearsal_step(plan_steps(Scenario(rate=[0.01])), None)
    assert step.concurrency == 16
    assert [request.due for request in step.requests] == [None] * 47


@pytest.mark.parametrize(("warmup", "copies"), [(None, 191), (10, 9), (1000, 500)])
def test_the_warm_up_grows_with_the_concurrency_unless_it_is_set(warmup, copies):
    step = rehearsal_step(plan_steps(Scenario(concurrency=[4, 64], requests=500)), warmup)
    assert (step.concurrency, len(step.requests)) == (64, copies)
