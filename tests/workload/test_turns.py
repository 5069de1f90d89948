"""How a chat's next request is made from a reply."""

import json

import pytest

from sgl_disagg_ext.tools.workload.openai_reply import OpenAiReplyReader
from sgl_disagg_ext.tools.workload.transcript import Transcript
from sgl_disagg_ext.tools.workload.turns import next_body, split_turns


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def streamed(*deltas):
    reader, transcript = OpenAiReplyReader(), Transcript()
    for delta in deltas:
        transcript.add(reader.read(json.dumps({"choices": [{"delta": delta}]}).encode()))
    return transcript


def call(index, arguments, name=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": name and f"id-{name}", "function": function}]}


def test_a_streamed_answer_is_carried_with_its_reasoning():
    answer = streamed({"reasoning_content": "Hm"}, {"content": "Hel"}, {"content": "lo"}, {})
    assert next_body({"messages": [said("user", "Hi")], "seed": 1}, answer, "More") == {
        "messages": [
            said("user", "Hi"),
            said("assistant", "Hello", reasoning_content="Hm"),
            said("user", "More"),
        ],
        "seed": 1,
    }


def test_a_whole_tool_call_gets_a_result_and_a_cut_one_stays_text():
    answer = streamed(call(0, "", "f"), call(0, '{"a"'), call(0, ": 1}"), call(1, '{"b', "g"))
    _, assistant, result = next_body({"messages": [said("user", "Hi")]}, answer, "42")["messages"]
    function = {"name": "f", "arguments": '{"a": 1}'}
    calls = [{"id": "id-f", "type": "function", "function": function}]
    assert assistant == said("assistant", '{"b', tool_calls=calls)
    assert result == said("tool", "42", tool_call_id="id-f")


def test_a_continued_message_is_joined_to_its_answer():
    body = {"messages": [said("user", "Hi"), said("assistant", "He")]}
    body["continue_final_message"] = True
    assert next_body(body, Transcript(text="llo"), "More") == {
        "messages": [said("user", "Hi"), said("assistant", "Hello"), said("user", "More")]
    }


@pytest.mark.parametrize(("echo", "text"), [(False, " b"), (True, "a b")])
def test_a_completion_carries_its_prompt_once(echo, text):
    body = next_body({"prompt": "a", "echo": echo}, Transcript(text=text), "c")
    assert body["prompt"] == "a b\n\nc"


@pytest.mark.parametrize(
    ("most", "turns"),
    [(1, ["sUaUatAU"]), (2, ["sUaUat", "U"]), (3, ["sU", "Uat", "U"]), (9, ["sU", "Uat", "U"])],
)
def test_a_conversation_is_split_at_its_last_answers(most, turns):
    roles = {"s": "system", "U": "user", "a": "assistant", "A": "assistant", "t": "tool"}
    messages = [said(roles[letter], letter) for letter in "sUaUatAU"]
    split = split_turns(messages, most)
    assert ["".join(message["content"] for message in turn) for turn in split] == turns
