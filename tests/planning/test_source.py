import json
import os
import socket

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.planning.source import OutOfReach, find_model
from tests.planning.mock_hub import mock_hub

# Finding a model does not look into its fields. Mamba's configs have a bare Infinity.
TEXT = json.dumps({"hidden_size": 4096, "time_step_limit": [0, float("inf")]}, indent=2)
QUANT = {"quantization": {"quant_algo": "FP8"}}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as pages:
        yield pages


def listing(files):
    return json.dumps({"id": "org/model", "siblings": files})


def cache(home):
    for name, text in (("refs/main", "abc"), ("snapshots/abc/config.json", TEXT)):
        path = home / "hub" / "models--org--model" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "config.json").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))

    for model in (tmp_path, tmp_path / "config.json"):
        source = find_model(str(model))
        assert source.config.values == json.loads(TEXT)
        assert source.model_path == str(tmp_path)


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ({"model-1-of-2": 5000, "model-2-of-2": 3000, "consolidated": 8000}, 8000),
        ({"model-1-of-2": 5000}, None),
        ({"model": 130}, None),
    ],
    ids=["whole", "part", "lfs_pointer"],
)
def test_only_a_whole_checkpoint_gives_the_weights_size(tmp_path, files, size):
    (tmp_path / "config.json").write_text(TEXT)
    for name, length in files.items():
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(length))

    assert find_model(str(tmp_path)).checkpoint_bytes == size


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n}', "config.json:3: not valid JSON"),
        ("[]", "one JSON object"),
        ("[" * 10**5, "deeply"),
    ],
    ids=["comma", "array", "deep"],
)
def test_a_broken_file_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(DisaggError, match=message) as raised:
        find_model(str(tmp_path))
    assert not isinstance(raised.value, OutOfReach)


def test_weights_given_as_the_config_are_refused_unread(tmp_path):
    with (path := tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(DisaggError, match="limit of 16 MiB"):
        find_model(str(path))


def test_a_name_is_fetched_at_its_revision(hub):
    hub["/org/model/resolve/refs%2Fpr%2F1/config.json"] = TEXT
    files = [{"rfilename": name, "size": 4096} for name in ("model.safetensors", "x/y.safetensors")]
    hub["/api/models/org/model/revision/refs%2Fpr%2F1?blobs=true"] = listing(files)

    source = find_model("org/model", "refs/pr/1")

    assert (source.model_path, source.checkpoint_bytes) == ("org/model", 4096)
    assert source.config.values["hidden_size"] == 4096


@pytest.mark.parametrize("listed", [["hf_quant_config.json"], None], ids=["listed", "no_listing"])
def test_a_names_quantization_file_is_fetched_too(hub, listed):
    hub["/org/model/resolve/main/config.json"] = TEXT
    assert find_model("org/model").quant_file is None

    hub["/org/model/resolve/main/hf_quant_config.json"] = json.dumps(QUANT)
    if listed:
        files = [{"rfilename": name} for name in listed]
        hub["/api/models/org/model?blobs=true"] = listing(files)
    assert find_model("org/model").quant_file.values == QUANT


def test_a_quantization_file_that_the_hub_fails_to_give_is_not_taken_for_none(hub):
    hub["/org/model/resolve/main/config.json"] = TEXT
    hub["/org/model/resolve/main/hf_quant_config.json"] = 503

    with pytest.raises(OutOfReach, match="HTTP 503"):
        find_model("org/model")


def test_a_quantization_file_belongs_to_the_config_json_beside_it(tmp_path):
    for name in ("config.json", "other.json"):
        (tmp_path / name).write_text(TEXT)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(QUANT))

    assert find_model(str(tmp_path)).quant_file.values == QUANT
    assert find_model(str(tmp_path / "other.json")).quant_file is None
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(DisaggError, match=r"hf_quant_config\.json:1: not valid JSON"):
        find_model(str(tmp_path))


def test_a_gated_model_needs_the_token(hub, tmp_path):
    hub["/org/model/resolve/main/config.json"] = TEXT
    del os.environ["HF_TOKEN"]
    with pytest.raises(OutOfReach, match=r"HTTP 401.*HF_TOKEN"):
        find_model("org/model")

    (tmp_path / "token").write_text("secret\n")
    assert find_model("org/model").checkpoint_bytes is None


def test_the_cache_stands_in_for_a_hub_that_is_down(hub, tmp_path):
    hub["/org/model/resolve/main/config.json"] = 503
    with pytest.raises(OutOfReach, match="HTTP 503"):
        find_model("org/model")

    cache(tmp_path)
    assert find_model("org/model").model_path == "org/model"
    with pytest.raises(OutOfReach, match="HTTP 404"):
        find_model("org/model", "another")


def test_offline_only_the_cache_is_read(tmp_path):
    with mock_hub(tmp_path, HF_HUB_OFFLINE="1") as hub:
        hub["/org/model/resolve/main/config.json"] = "{}"
        with pytest.raises(OutOfReach, match="Unset HF_HUB_OFFLINE"):
            find_model("org/model")
        cache(tmp_path)
        assert find_model("org/model").config.values == json.loads(TEXT)


def test_a_newer_config_is_read_and_leaves_the_cache_as_it_was(hub, tmp_path):
    cache(tmp_path)
    before = {file: file.read_text() for file in (tmp_path / "hub").rglob("*") if file.is_file()}
    hub["/org/model/resolve/main/config.json"] = '{"hidden_size": 8}'

    assert find_model("org/model").config.values == {"hidden_size": 8}
    assert {f: f.read_text() for f in (tmp_path / "hub").rglob("*") if f.is_file()} == before


def test_a_hub_that_takes_no_connection_is_out_of_reach(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            mock_hub(tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}"),
            pytest.raises(OutOfReach, match="Connection refused"),
        ):
            find_model("org/model")


@pytest.mark.parametrize(
    ("size", "message"), [(1, "not valid JSON"), (17 << 20, "limit of 16 MiB")]
)
def test_a_bad_config_on_the_hub_is_not_replaced_by_the_cached_one(hub, tmp_path, size, message):
    cache(tmp_path)
    hub["/org/model/resolve/main/config.json"] = "x" * size
    with pytest.raises(DisaggError, match=message):
        find_model("org/model")


@pytest.mark.parametrize("page", ["<html>", "[]", "{}", '{"id": "m", "siblings": [1]}', 503])
def test_a_mirror_need_not_list_files(hub, page):
    hub["/org/model/resolve/main/config.json"] = TEXT
    hub["/api/models/org/model?blobs=true"] = page
    assert find_model("org/model").checkpoint_bytes is None


@pytest.mark.parametrize("token", ["hf_ab\vcd", "hf_abécd"])
def test_a_malformed_token_is_not_shown(tmp_path, token):
    with mock_hub(tmp_path, HF_TOKEN=token), pytest.raises(OutOfReach, match="token") as raised:
        find_model("org/model")
    assert "hf_ab" not in str(raised.value)


def test_a_folder_without_a_config_is_out_of_reach(tmp_path):
    with pytest.raises(OutOfReach, match=r"config\.json does not exist"):
        find_model(str(tmp_path))


@pytest.mark.parametrize("model", ["./absent", "absent/config.json", "a/b/c", "", "two words"])
def test_a_missing_path_is_not_looked_up(hub, model):
    with pytest.raises(OutOfReach, match="is not a file, a folder or a Hugging Face name"):
        find_model(model)
