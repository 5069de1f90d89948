import os
from unittest import mock

import sgl_disagg_cpu


def test_the_platform_is_inert_unless_selected():
    with mock.patch.dict(os.environ, {"SGLANG_PLATFORM": "another"}, clear=True):
        assert sgl_disagg_cpu.activate() is None
        assert dict(os.environ) == {"SGLANG_PLATFORM": "another"}


def test_its_defaults_yield_to_the_user():
    chosen = {"SGLANG_PLATFORM": "disagg_cpu", "TORCHDYNAMO_DISABLE": "0"}
    with mock.patch.dict(os.environ, chosen, clear=True):
        assert sgl_disagg_cpu.activate() is not None
        assert os.environ["TORCHDYNAMO_DISABLE"] == "0"
        assert os.environ["TRITON_INTERPRET"] == "1"
