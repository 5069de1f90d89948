"""Chat files and OpenAI batch files, from their records to the bodies that `loadtest` sends."""

import json

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.steps import plan_steps
from sgl_disagg_ext.tools.workload.prompts import read_prompts

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "wave"}}]


def batch(url="/v1/chat/completions", **body):
    return {"custom_id": "1", "method": "POST", "url": url, "body": body}


@pytest.fixture
def write(tmp_path):
    def write(*records):
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
        return tmp_path / "p.jsonl"

    return write


@pytest.mark.parametrize(
    ("record", "body"),
    [
        ({"messages": [USER], "id": 7, "source": "web"}, {"messages": [USER]}),
        ({"messages": [USER, ANSWER, USER, ANSWER]}, {"messages": [USER, ANSWER, USER]}),
        ({"messages": [USER], "system": "Be brief."}, {"messages": [SYSTEM, USER]}),
        ({"messages": [USER], "return_logprob": False}, {"messages": [USER]}),
        ({"prompt": [SYSTEM, USER]}, {"messages": [SYSTEM, USER]}),
        ({"Messages": [{"Role": "User", "Content": "Hi", "name": None}]}, {"messages": [USER]}),
        (
            {"messages": [USER], "tools": TOOLS, "max_tokens": "9", "stop": None},
            {"messages": [USER], "tools": TOOLS, "max_tokens": 9},
        ),
        (
            {"messages": [USER, ANSWER], "continue_final_message": True},
            {"messages": [USER, ANSWER], "continue_final_message": True},
        ),
        ({"messages": [USER], "text": "<user>Hi<bot>Hello"}, {"messages": [USER]}),
        ({"text": "Hi", "lora_path": "a"}, {"prompt": "Hi", "lora_path": "a"}),
        (
            {"prompt": "Hi", "max_tokens": 3, "stop": "\n", "temperature": 0},
            {"prompt": "Hi", "max_tokens": 3, "stop": "\n", "temperature": 0},
        ),
        (
            {"input_ids": [1], "sampling_params": {"max_new_tokens": 3, "top_k": 2}},
            {"prompt": [1], "max_tokens": 3, "top_k": 2},
        ),
        ({"prompt": "Hi", "system": "Be brief."}, {"messages": [SYSTEM, USER]}),
        ({"question": "Hi", "system_prompt": "Be brief."}, {"messages": [SYSTEM, USER]}),
        ({"prompt": "Hi", "tools": TOOLS}, {"messages": [USER], "tools": TOOLS}),
        (batch(messages=[USER, ANSWER], priority=3), {"messages": [USER, ANSWER], "priority": 3}),
        (batch("/chat/completions", messages=[USER], stream=False, rid="a"), {"messages": [USER]}),
        (batch("/v1/completions", prompt=[1, 2], model="m"), {"prompt": [1, 2], "model": "m"}),
    ],
)
def test_a_record_gives_the_request_that_it_stands_for(write, record, body):
    (prompt,) = read_prompts(write(record))
    assert prompt.content.body == body


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"instruction": "When?", "context": "In May.", "response": "May"}, "When?\n\nIn May."),
        ({"instruction": "When?", "context": "", "response": "May"}, "When?"),
        ({"context": "In May.", "question": "When?", "answers": {}}, "In May.\n\nWhen?"),
        ({"passage": "In May.", "question": "In June?"}, "In May.\n\nIn June?"),
        ({"prompt": "In May. When?", "context": "In May.", "question": "When?"}, "In May. When?"),
        (
            {"instruction": "Add.", "input": "1 2", "text": "Task:\n\nAdd.\n\nOn 1 2\n\nIs 3"},
            "Add.\n\n1 2",
        ),
        ({"prompt": "Hi", "messages": [USER, ANSWER]}, "Hi"),
        ({"prompt": "", "text": "Hi", "system": "", "images": []}, "Hi"),
    ],
)
def test_a_data_sets_record_is_sent_whole_and_without_its_answer(write, record, text):
    assert read_prompts(write(record))[0].content == text


def test_a_named_field_settles_which_of_two_is_sent(write, caplog):
    path = write({"prompt": "Bye", "messages": [USER]})
    assert read_prompts(path, "prompt")[0].content == "Bye"
    assert "not sent: 'messages'" in caplog.text
    assert read_prompts(path, "messages")[0].content.body == {"messages": [USER]}


def test_each_unknown_field_is_named_once(write, caplog):
    read_prompts(write({"id": 1, "prompt": "a", "max_toknes": 2}, {"prompt": "b", "topic": "c"}))
    (warning,) = caplog.messages
    assert warning.endswith("not sent: 'max_toknes', 'topic'")


def test_each_prompt_of_a_completion_is_a_request(write):
    prompts = read_prompts(write(batch("/v1/completions", prompt=["a", "b"], max_tokens=2)))
    assert [(prompt.content.body, prompt.origin) for prompt in prompts] == [
        ({"prompt": text, "max_tokens": 2}, "p.jsonl:1") for text in "ab"
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": []}, "the conversation is empty"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [ANSWER]}, "only the assistant's messages"),
        ({"messages": [USER, {"from": "gpt", "value": "a"}]}, "message 2 needs a role"),
        ({"messages": [{"role": "human", "content": "a"}]}, "message 1 has the role 'human'"),
        ({"messages": [{"role": "user"}]}, "message 1 needs text"),
        ({"messages": [{"role": "user", "content": "\ud83d"}]}, "surrogate"),
        (USER, "a single message"),
        ({"prompt": "a", "Prompt": "bc"}, "'Prompt' is given twice"),
        ({"prompt": "a", "max_tokens": float("inf")}, "max_tokens must be .* not Infinity"),
        ({"text": "a", "return_logprob": True}, "'return_logprob' cannot be sent"),
        (batch("/v1/embeddings", input="a"), "its url is /v1/embeddings"),
        (batch(prompt="a"), "must have messages"),
        (batch("/v1/completions", prompt=["a", " "]), "the prompt is empty"),
        (batch(messages=[USER], n=2), "n is 2"),
        (batch(messages=[USER], max_tokens=0), "max_tokens must be a whole number above 0"),
        ({"text": "a", "image_data": "cat.png"}, "image_data cannot be sent"),
        ({"messages": [USER], "images": ["cat.png"]}, "images cannot be sent"),
        ({"text": "a", "sampling_params": {"beam_width": 2}}, "'beam_width' cannot be sent"),
        ({"text": "a", "max_tokens": 1, "max_new_tokens": 2}, "max_tokens is given twice"),
        ({"input_ids": [1], "system": "a"}, "system can be sent only with a prompt of text"),
        ({"messages": [SYSTEM, USER], "system": "Be long."}, "system differs"),
        ({"messages": [USER], "suffix": "a"}, "suffix cannot be sent with a chat"),
        ({"messages": [USER], "context": "In May."}, "has context beside messages"),
        ({"prompt": "Hi", "messages": [SYSTEM, USER]}, "has messages beside prompt"),
        ({"question": "Which?", "choices": ["a", "b"]}, "has choices beside .*--prompt-field"),
        ({"question": "When?", "text": "In May."}, "has text beside question"),
        ({"question": "When?", "context": {"title": ["May"]}}, "has context beside question"),
        ({"instruction": "Go on.", "history": [["a", "b"]]}, "has history beside"),
        (batch(messages=[USER]) | {"max_tokens": 2}, "max_tokens is outside the body"),
        ({"title": "a", "body": "b"}, "no prompt under"),
    ],
)
def test_a_bad_record_is_named_with_its_cause(write, record, message):
    with pytest.raises(DisaggError, match=rf"p\.jsonl:2: .*{message}"):
        read_prompts(write({"messages": [USER]}, record))


def test_a_lines_own_settings_win_over_the_scenarios(write, caplog):
    own = {"model": "m", "max_completion_tokens": 3, "temperature": 0.7, "ignore_eos": False}
    path = write(batch(messages=[USER]), batch(messages=[USER], **own))

    (step,) = plan_steps(Scenario(prompts=str(path), output_len=20))

    common = {"messages": [USER], "stream": True, "stream_options": {"include_usage": True}}
    assert [request.body() for request in step.requests] == [
        common | {"model": "default", "max_tokens": 20, "temperature": 0, "ignore_eos": True},
        common | own,
    ]
    assert "1 of 2 prompts set their own max_tokens" in caplog.text
