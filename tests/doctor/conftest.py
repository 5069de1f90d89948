import pytest

from sgl_disagg_ext.tools.doctor.host import Host


@pytest.fixture
def host(tmp_path):
    def build(environ=(), files=(), gpus=0, max_open_files=None, max_locked_bytes=None):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        limits = {"max_open_files": max_open_files, "max_locked_bytes": max_locked_bytes}
        return Host(environ=dict(environ), gpus=gpus, root=tmp_path, **limits)

    return build
