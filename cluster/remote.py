"""The commands that reach a running cluster through one of its routers."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import grpc
from google.protobuf.json_format import MessageToDict

from baton.client import CallError, Client, Connection
from baton.client.calls import Prompt
from baton.protocol.errors import UserError
from baton.protocol.v1 import admin_pb2 as pb
from baton.protocol.v1.admin_pb2_grpc import AdminStub
from baton.protocol.v1.inference_pb2 import Timing

_Reply = TypeVar("_Reply")

_CALL_S = 10
_POLL_S = 0.1
_WATCH_S = 1


class Unreachable(UserError):
    """No router answers."""


def status_json(status: pb.ClusterStatus) -> dict[str, Any]:
    return MessageToDict(
        status, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )


class Remote:
    def __init__(
        self, address: str, ca_file: Path | None, environment: Mapping[str, str] = os.environ
    ) -> None:
        self._api_key = environment.get("BATON_API_KEY")
        self._connection = Connection(address, environment.get("BATON_ADMIN_KEY"), ca_file or False)
        self._admin = AdminStub(self._connection.channel())

    def client(self) -> Client:
        return Client(self._connection.address, api_key=self._api_key, tls=self._connection.tls)

    def generate(self, prompt: str, max_tokens: int, temperature: float, *, chat: bool) -> Timing:
        """Print the reply as it comes."""
        given: Prompt = [{"role": "user", "content": prompt}] if chat else prompt
        timing = Timing()
        with self.client() as client:
            for piece in client.generate(given, max_tokens=max_tokens, temperature=temperature):
                print(piece.reasoning_content + piece.text, end="", flush=True)
                timing.MergeFrom(piece.timing)
        print(flush=True)
        return timing

    def status(self) -> pb.ClusterStatus:
        return self._call(self._admin.Status, pb.StatusRequest())

    def hardware(self) -> dict[str, str]:
        return dict(self._call(self._admin.Profile, pb.ProfileRequest()).hardware)

    def show_status(self, *, as_json: bool, watch: bool) -> None:
        if as_json:
            print(json.dumps(status_json(self.status()), indent=None if watch else 2), flush=True)
            while watch:
                time.sleep(_WATCH_S)
                print(json.dumps(status_json(self.status())), flush=True)
            return
        from baton.cluster import display

        if watch:
            display.watch(self.status, _WATCH_S)
        else:
            display.show(self.status())

    def scale(
        self, prefill: int | None, decode: int | None, *, auto: bool, wait: bool, timeout_s: float
    ) -> None:
        request = pb.ScaleRequest(prefill=prefill, decode=decode, resume_autoscaler=auto)
        status = self._call(self._admin.Scale, request)
        if status.autoscaler == "paused":
            print("The autoscaler is paused. `clusterctl scale --auto` resumes it.")
        goal = f"Scaling to {status.prefill} prefill and {status.decode} decode"
        self._follow(goal, status, wait, timeout_s)

    def drain(self, worker: str, *, wait: bool, timeout_s: float) -> None:
        status = self._call(self._admin.Drain, pb.DrainRequest(worker=worker))
        self._follow(f"Replacing {worker}", status, wait, timeout_s)

    def restart(self, *, wait: bool, timeout_s: float) -> None:
        status = self._call(self._admin.Restart, pb.RestartRequest())
        self._follow("Restarting the workers", status, wait, timeout_s)

    def _follow(self, goal: str, status: pb.ClusterStatus, wait: bool, timeout_s: float) -> None:
        """Even without `wait`, stay for the controller's first word on the change."""
        from baton.cluster import display

        revision = status.revision
        deadline = time.monotonic() + (timeout_s if wait else min(timeout_s, _CALL_S))
        with display.Progress() as progress:
            while status.revision < revision or not (
                status.settled if wait else status.acknowledged
            ):
                if status.stuck or time.monotonic() > deadline:
                    break
                if wait:
                    progress.show(goal, status)
                time.sleep(_POLL_S)
                status = self.status()
        if status.stuck or not status.acknowledged or (wait and not status.settled):
            cause = status.problem or f"It is still under way after {timeout_s:g} s."
            raise UserError(f"{goal} is recorded but not done. {cause}")
        if wait:
            display.show(status)
        else:
            print(f"{goal}. {status.problem}".strip())

    def _call(self, method: Callable[..., _Reply], request: object) -> _Reply:
        try:
            with self._connection.errors():
                return method(request, timeout=_CALL_S, metadata=self._connection.metadata)
        except CallError as error:
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise Unreachable(self._connection.unreachable) from None
            raise
