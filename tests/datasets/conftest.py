import pytest


@pytest.fixture
def make_tree(tmp_path):
    """Return a function that creates empty files, and text files from ``name=text``."""

    def create_files(*names):
        for name, _, text in (name.partition("=") for name in names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path

    return create_files
