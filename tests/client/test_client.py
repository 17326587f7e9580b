import socket
import subprocess
import sys

import pytest

from baton.client import AsyncClient, CallError, Client
from baton.protocol.errors import UserError
from tests.router.conftest import folder, served, shared  # noqa: F401
from tests.router.served import run, wait_until

# ruff: noqa: F811


def test_the_async_client_gives_what_the_blocking_one_does(served):
    served.say("Hello, world!")

    async def calls():
        async with AsyncClient(served.address) as client:
            with pytest.raises(CallError, match="token id 9999"):
                await client.complete([9999])
            reply = await client.complete("a", stop="world")
            return reply.text, await client.detokenize(await client.tokenize("naïve"))

    assert run(calls()) == ("Hello, ", "naïve")
    assert served.grpc.complete("a", stop="world").text == "Hello, "
    assert served.grpc.detokenize(served.grpc.tokenize("naïve")) == "naïve"


def test_closing_a_stream_cancels_its_job(served):
    served.worker.step_s = 0.01
    pieces = served.grpc.generate("a")
    next(pieces)
    assert served.worker.running
    pieces.close()
    wait_until(lambda: not served.worker.running)


def test_mistakes_are_user_errors(served):
    with pytest.raises(UserError, match="max_token"):
        served.grpc.complete("a", max_token=1)
    with pytest.raises(UserError, match="one choice"):
        served.grpc.complete("a", max_tokens=1, n=2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with (
            Client(address) as client,
            pytest.raises(CallError, match=f"router answers at {address}"),
        ):
            client.complete("a")


@pytest.mark.parametrize(
    ("module", "heavy"),
    [("client", "numpy pydantic torch"), ("router.app", "torch transformers")],
)
def test_importing_is_light(module, heavy):
    code = f"import sys, baton.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {*loaded} & {*heavy.split()}
