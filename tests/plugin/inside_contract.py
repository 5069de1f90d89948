"""Every member that SGLang's scheduler uses on a manager, sender or receiver, we have."""

import ast
import inspect
from collections import defaultdict
from pathlib import Path

import pytest
import sglang.srt

from sgl_disagg_ext.plugin.manager import ExtKVManager
from sgl_disagg_ext.plugin.receiver import ExtKVReceiver
from sgl_disagg_ext.plugin.sender import ExtKVSender

SGLANG = Path(next(iter(sglang.srt.__path__)))
CALLERS = ("disaggregation/*.py", "managers/**/*.py")

# What SGLang calls the objects.
NAMES = {
    ExtKVManager: {"kv_manager", "kv_mgr"},
    ExtKVSender: {"disagg_kv_sender", "kv_sender", "sender", "poller"},
    ExtKVReceiver: {"kv_receiver", "receiver"},
}

UNREACHED = {
    "SGLang checks first that the member is there": [
        "deregister_buffer_to_engine",
        "register_buffer_to_engine",
        "set_kv_buffer_tensors",
    ],
    "only for the built-in backends": [
        "attn_cp_rank",
        "attn_cp_size",
        "decode_pulls_last_pp_stage",
        "is_hybrid_mla_backend",
        "send_counts",
        "set_draft_kv_tensors",
        "transfer_infos",
    ],
    "our hook always gives the DP rank": [
        "_ensure_prefill_recompute_executor",
        "prefill_info_table",
        "try_ensure_parallel_info",
    ],
    "the feature is refused at start-up": ["conclude_state"],
}


def uses():
    """For each class and member, the nodes that read or call it."""
    found = defaultdict(list)
    for file in (file for pattern in CALLERS for file in SGLANG.glob(pattern)):
        in_disaggregation = file.parent.name == "disaggregation"
        tree = ast.parse(file.read_text())
        calls = {id(node.func): node for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            if not (isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)):
                continue
            owner = getattr(node.value, "attr", None) or getattr(node.value, "id", "")
            for ours, names in NAMES.items():
                if owner in names and (in_disaggregation or "kv" in owner):
                    found[ours, node.attr].append(calls.get(id(node), node))
    return found


def members(ours):
    assigned = {
        node.attr
        for base in ours.__mro__
        if base.__module__.startswith("sgl_disagg_ext")
        for node in ast.walk(ast.parse(inspect.getsource(base)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    return assigned | set(dir(ours))


def lacking(used):
    missing = {name for ours, name in used if name not in members(ours)}
    for (ours, name), nodes in used.items():
        if inspect.isfunction(method := getattr(ours, name, None)):
            passed = {k.arg for node in nodes for k in getattr(node, "keywords", ()) if k.arg}
            missing |= {f"{name}({k}=)" for k in passed - set(inspect.signature(method).parameters)}
    return missing


@pytest.fixture(scope="module")
def used():
    return uses()


def test_we_lack_only_what_is_never_reached(used):
    assert sorted(lacking(used)) == sorted(name for names in UNREACHED.values() for name in names)


@pytest.mark.parametrize(
    ("ours", "member"),
    [
        (ExtKVManager, "is_abort_release_safe"),
        (ExtKVManager, "deferred_bootstrap"),
        (ExtKVSender, "poll_pp_consensus"),
        (ExtKVReceiver, "bootstrap_infos"),
    ],
)
def test_a_missing_member_is_noticed(used, monkeypatch, ours, member):
    monkeypatch.delattr(ours, member)

    assert member in lacking(used)
