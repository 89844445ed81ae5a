import textwrap

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes deploy.yaml in the current folder, beside an empty m.py."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").touch()

    def write(content):
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip("\n").encode()
        (tmp_path / "deploy.yaml").write_bytes(data)
        return "deploy.yaml"

    return write
