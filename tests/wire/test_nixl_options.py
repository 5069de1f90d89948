"""The variables and flags of SGLang's own NIXL backend, as ours reads them."""

import pytest

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.wire.nixl.options import PARAMETERS, Options


def test_the_adapters_become_nixls_list_unless_ucx_has_its_own():
    assert Options.read("mlx5_0,mlx5_1", {}).parameters["device_list"] == "mlx5_0, mlx5_1"
    assert "device_list" not in Options.read("mlx5_0", {"UCX_NET_DEVICES": "eth0"}).parameters


def test_the_operators_parameters_are_passed_on_beside_ours():
    environ = {PARAMETERS: '{"num_workers": "2", "engine_config": "MAX_RMA_RAILS=4"}'}

    assert Options.read(None, environ).parameters == {
        "num_workers": "2",
        "engine_config": "TCP_CONN_NB=y,USE_MT_MUTEX=y,MAX_RMA_RAILS=4",
    }


@pytest.mark.parametrize(
    ("transports", "accepted"),
    [("tcp", True), ("tcp,cuda_copy,self", True), ("", False), ("rc,tcp", False), ("^tcp", False)],
)
def test_tcp_is_accepted_only_where_nothing_else_is_allowed(transports, accepted):
    assert Options.read(None, {"UCX_TLS": transports}).asks_for_tcp is accepted


@pytest.mark.parametrize(
    ("devices", "parameters", "cause"),
    [
        ("mlx5_0:1", "{}", "NIXL uses port 1"),
        ("mlx5_0", '{"device_list": "mlx5_1"}', "name different adapters"),
        (None, "[]", "not a JSON object"),
        (None, '{"ucx_error_handling_mode": "none"}', "a dead peer would hang"),
    ],
)
def test_bad_choices_are_refused_by_name(devices, parameters, cause):
    with pytest.raises(ConfigError, match=cause):
        Options.read(devices, {PARAMETERS: parameters})
