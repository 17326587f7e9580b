import pytest

from tests.router.served import Served, tool_tokenizer


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    tool_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def shared(folder):
    with Served(folder) as served:
        yield served


@pytest.fixture
def served(shared):
    """A router with default settings. Every test must leave it, and its worker, with no work."""
    yield shared
    shared.reset()
