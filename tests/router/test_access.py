import grpc
import pytest

from baton.client import CallError, Client, Connection
from baton.protocol.errors import UserError
from baton.protocol.settings import Settings
from baton.router.access import check_access
from baton.router.errors import RequestError
from tests.router.served import Served, wait_until


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    monkeypatch.delenv("BATON_ADMIN_KEY", raising=False)


def status(served, key, **fields):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    body = {"prompt": "a", "max_tokens": 1} | fields
    return served.http.post("/v1/completions", json=body, headers=headers).status_code


def add_admin(server):
    async def answer(request, context):
        return b"done"

    methods = {"Do": grpc.unary_unary_rpc_method_handler(answer)}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("baton.v1.Admin", methods)]
    )


def call_admin(served, key):
    connection = Connection(served.address, key)
    with connection.channel() as channel, connection.errors():
        return channel.unary_unary("/baton.v1.Admin/Do")(b"", metadata=connection.metadata)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_any_host_but_loopback_needs_keys(host, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", " ")
    with pytest.raises(UserError, match="needs API keys"):
        check_access(Settings(host=host))
    monkeypatch.setenv("BATON_API_KEY", "key")
    assert check_access(Settings(host=host)).api.configured


def test_unusable_key_and_tls_files_are_named(tmp_path):
    missing = tmp_path / "missing"
    for access in ({"api_keys_file": missing}, {"tls_cert_file": missing, "tls_key_file": missing}):
        with pytest.raises(UserError, match=str(missing)):
            check_access(Settings(access=access))


def test_admin_needs_a_key_of_its_own(monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "key")
    with pytest.raises(RequestError, match="Admin is off"):
        check_access(Settings()).check_admin("Bearer key")
    monkeypatch.setenv("BATON_ADMIN_KEY", "key")
    with pytest.raises(UserError, match="of its own"):
        check_access(Settings())


def test_each_key_opens_only_its_own_doors(folder, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "user")
    monkeypatch.setenv("BATON_ADMIN_KEY", "boss")
    with Served(folder, add_admin) as served:
        assert [status(served, key) for key in ("user", "boss", "use", None)] == [
            200,
            401,
            401,
            401,
        ]
        paths = ("/health", "/metrics", "/v1/models")
        assert [served.http.get(path).status_code for path in paths] == [200, 200, 401]
        assert served.grpc.tokenize("a")
        assert call_admin(served, "boss") == b"done"
        with Client(served.address, api_key="boss") as client:
            for refused in (
                lambda: client.complete("a"),
                lambda: client.tokenize("a"),
                lambda: client.detokenize([5]),
                lambda: call_admin(served, "user"),
                lambda: call_admin(served, None),
            ):
                with pytest.raises(CallError) as raised:
                    refused()
                assert raised.value.code is grpc.StatusCode.UNAUTHENTICATED


def test_keys_rotate_without_a_restart_and_each_has_its_own_cache(folder, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbfone\r\n\r\n# a note\r\n two # of a team\r\n")
    with Served(folder, access={"api_keys_file": keys}) as served:
        for key, salt in [("one", ""), ("one", ""), ("one", "salt"), ("two", ""), ("two", "salt")]:
            assert status(served, key, cache_salt=salt) == 200
        scopes = [job.cache_scope for job in served.worker.submitted]
        assert scopes[0] == scopes[1] and len(set(scopes)) == 4
        assert status(served, "# a note") == 401
        keys.write_text("three")
        wait_until(lambda: status(served, "three") == 200)
        assert status(served, "one") == 401
        keys.write_text("")
        wait_until(lambda: status(served, "three") == 401)
        assert status(served, None) == 401
