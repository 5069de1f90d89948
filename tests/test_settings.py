import pytest

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import Settings, transport_setting


def read(**variables):
    return Settings.from_env({f"SGL_DISAGG_{name}": value for name, value in variables.items()})


@pytest.mark.parametrize(
    ("more", "transport"),
    [
        ({}, "mapped"),
        ({"MOONCAKE_PROTOCOL": "RDMA", "SGL_DISAGG_PATH": "direct"}, "mapped"),
        ({"SGL_DISAGG_TRANSPORT": "mooncake"}, "mooncake"),
        ({"SGL_DISAGG_TRANSPORT": "tcp"}, "tcp"),
        ({"SGL_DISAGG_PATH": " Packed"}, "auto"),
        ({"MC_FORCE_TCP": "1"}, "auto"),
        ({"MOONCAKE_PROTOCOL": "tcp"}, "auto"),
        ({"MOONCAKE_PROTOCOL": "efa"}, "auto"),
    ],
)
def test_the_mapped_wire_is_the_default_for_cuda_ipc(more, transport):
    environ = {"MC_INTRANODE_NVLINK": "1"} | more
    assert Settings.from_env(environ).transport == transport
    assert transport_setting(environ).transport == transport


def test_mooncake_is_the_default_for_nvlink_between_hosts():
    assert not Settings.from_env({"MC_FORCE_MNNVL": "1"}).is_mapped


def test_unset_blank_and_foreign_variables_leave_the_defaults():
    settings = Settings.from_env({"SGL_DISAGG_STAGING_MB": " ", "PATH": "/bin", "TOKEN": "x"})
    assert settings == Settings()
    assert (settings.staging_mb, settings.token, settings.control_port_range()) == (256, None, None)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("TRANSPORT", "RDMA", "rdma"),
        ("PATH", " packed\n", "packed"),
        ("STAGING_MB", "8", 8),
        ("RETRACTION_STORE_MB", "0.5", 0.5),
        ("WITHHOLD_LIMIT", "1", 1.0),
        ("BOOTSTRAP_URL", "http://[fd00::1]:8998", "http://[fd00::1]:8998"),
        ("BOOTSTRAP_URL", "https://daemon/kv/", "https://daemon/kv/"),
        ("TOKEN", "0123", "0123"),
        ("TOKEN", "MiXed=/+", "MiXed=/+"),
    ],
)
def test_a_value_is_read_with_its_type(name, text, value):
    parsed = getattr(read(**{name: text}), name.lower())
    assert (parsed, type(parsed)) == (value, type(value))


def test_a_port_range_includes_both_ends():
    assert list(read(CONTROL_PORTS="17100-17102").control_port_range()) == [17100, 17101, 17102]


BAD = {
    "TRANSPORT": ["nvlink", "null"],
    "PATH": ["fast"],
    "STAGING_MB": ["7", "16385", "8.5", "256MB", "null"],
    "RETRACTION_STORE_MB": ["-1", "inf", "nan"],
    "WITHHOLD_LIMIT": ["25%", "1.5", "nan"],
    "CONTROL_PORTS": ["17100", "17199-17100", "0-10", "65000-65536", "null"],
    "BOOTSTRAP_URL": [
        *("daemon:8998", "ftp://daemon", "http://", "http://daemon:0", "http://daemon:99999"),
        *("http://[fd00::1", "http://fd00::1:8998", "http://daemon?x=1", "http://daemon#x", "null"),
    ],
}


@pytest.mark.parametrize(("name", "text"), [(name, text) for name in BAD for text in BAD[name]])
def test_a_bad_value_is_refused_by_name(name, text):
    with pytest.raises(ConfigError, match=f"SGL_DISAGG_{name}=") as refusal:
        read(**{name: text})
    assert text in str(refusal.value)


@pytest.mark.parametrize("token", ["two words", "sécret", "x" * 513])
def test_a_bad_token_is_refused_without_being_shown(token):
    with pytest.raises(ConfigError, match="SGL_DISAGG_TOKEN is not valid") as refusal:
        read(TOKEN=token)
    assert token not in str(refusal.value)


def test_a_misspelt_name_is_refused_with_the_right_one():
    with pytest.raises(ConfigError, match="Did you mean SGL_DISAGG_TOKEN"):
        read(TOKN="secret")


@pytest.mark.parametrize(
    "name", ["BOOTSTRAP_PORT", "BOOTSTRAP_SERVICE_HOST", "BOOTSTRAP_PORT_8998_TCP", "PORT"]
)
def test_names_that_kubernetes_injects_only_warn(name, caplog):
    assert read(**{name: "tcp://10.0.0.1:8998"}) == Settings()
    assert f"SGL_DISAGG_{name} is not a setting" in caplog.text
