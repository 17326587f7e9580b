"""The Admin service. It changes the desired state in the store, and reports what came of it."""

import asyncio
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import grpc
from msgspec.structs import asdict, replace

from baton.cluster.state import Desired, Member, Phase, Roster
from baton.cluster.store import Snapshot, Store, StoreUnavailable
from baton.protocol.errors import UserError
from baton.protocol.messages import Load, Role, WorkerState
from baton.protocol.settings.cluster import MAX_POOL_SIZE
from baton.protocol.v1 import admin_pb2 as pb
from baton.protocol.v1 import admin_pb2_grpc

if TYPE_CHECKING:
    from baton.router.app import Router

_INSPECT_S = 0.2  # for a worker that takes longer, its last beat is shown
_PROFILE_S = 5
_Context = grpc.aio.ServicerContext[Any, Any]


class Admin(admin_pb2_grpc.AdminServicer):
    def __init__(self, store: Store, router: "Router", latest: Callable[[], Snapshot]) -> None:
        self._store = store
        self._router = router
        self._latest = latest

    async def Status(self, request: pb.StatusRequest, context: _Context) -> pb.ClusterStatus:
        inspections = await self._router.inspect(_INSPECT_S)
        attached = self._router.loads()
        loads = attached | {
            id: seen.load for id, seen in inspections.items() if seen and id in attached
        }
        return describe(self._latest(), loads)

    async def Scale(self, request: pb.ScaleRequest, context: _Context) -> pb.ClusterStatus:
        def scale(desired: Desired, roster: Roster) -> Desired:
            if request.resume_autoscaler and not roster.autoscaling:
                raise UserError("There is no autoscaler to resume: autoscale.enabled is false.")
            prefill = request.prefill if request.HasField("prefill") else desired.prefill
            decode = request.decode if request.HasField("decode") else desired.decode
            if max(prefill, decode) > MAX_POOL_SIZE:
                raise UserError(f"A pool can have at most {MAX_POOL_SIZE} workers.")
            if prefill and not decode:
                raise UserError("Prefill workers need a decode worker. To stop all, set both to 0.")
            paused = roster.autoscaling and not request.resume_autoscaler
            return replace(desired, prefill=prefill, decode=decode, autoscaler_paused=paused)

        return await self._change(scale, context)

    async def Drain(self, request: pb.DrainRequest, context: _Context) -> pb.ClusterStatus:
        def drain(desired: Desired, roster: Roster) -> Desired:
            named = [m.name for m in roster.members if m.id.startswith(request.worker)]
            if len(named) != 1 or not request.worker:
                ids = ", ".join(member.id for member in roster.members)
                raise UserError(f"{request.worker!r} must name exactly one of the workers: {ids}.")
            earlier = [m.name for m in roster.members if m.name in desired.drain]
            return replace(desired, drain=tuple(sorted({*earlier, *named})))

        return await self._change(drain, context)

    async def Restart(self, request: pb.RestartRequest, context: _Context) -> pb.ClusterStatus:
        def restart(desired: Desired, roster: Roster) -> Desired:
            return replace(desired, restart=tuple(member.name for member in roster.members))

        return await self._change(restart, context)

    async def Profile(self, request: pb.ProfileRequest, context: _Context) -> pb.ProfileReply:
        inspections = (await self._router.inspect(_PROFILE_S)).items()
        return pb.ProfileReply(hardware={id: seen.profile for id, seen in inspections if seen})

    async def _change(
        self, edit: Callable[[Desired, Roster], Desired], context: _Context
    ) -> pb.ClusterStatus:
        def change() -> Snapshot:
            snapshot = self._store.snapshot()
            known, roster = snapshot.desired, snapshot.roster
            if known is None or roster is None:
                raise StoreUnavailable("The store is empty until a controller has filled it.")
            desired = self._store.change(lambda stored: edit(stored or known, roster))
            return Snapshot(desired, roster, snapshot.leader)

        try:
            return describe(await asyncio.to_thread(change), self._router.loads())
        except StoreUnavailable as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except UserError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))


def describe(snapshot: Snapshot, loads: dict[str, Load]) -> pb.ClusterStatus:
    """`loads` has the workers that this router is attached to."""
    desired, roster = snapshot.desired, snapshot.roster
    assert desired is not None and roster is not None
    rows = [row for member in roster.members for row in _rows(member, loads.get(member.id))]
    # A router hears of a change of role from the worker, which may be after the controller has.
    agreed = all(
        (load := loads.get(m.id)) and load.state is WorkerState.READY and load.roles == m.roles
        for m in roster.members
        if not m.cordoned
    )
    acknowledged = snapshot.current and roster.revision == desired.revision
    autoscaler = "paused" if desired.autoscaler_paused else "on"
    absent = "No controller is acting, or the store is down. Workers will not be replaced."
    return pb.ClusterStatus(
        model=roster.deployment.spec.name,
        prefill=desired.prefill,
        decode=desired.decode,
        autoscaler=autoscaler if roster.autoscaling else "off",
        controller_alive=snapshot.current,
        acknowledged=acknowledged,
        revision=desired.revision,
        settled=acknowledged and roster.settled and agreed,
        problem=roster.problem if snapshot.current else absent,
        stuck=acknowledged and roster.stuck,
        workers=sorted(rows, key=lambda row: row.role != Role.PREFILL),
    )


def _rows(member: Member, load: Load | None) -> Iterator[pb.WorkerStatus]:
    state: str = member.phase
    if member.phase is Phase.READY:
        state = load.state if load else "unreachable"
    for role in member.roles:
        row = pb.WorkerStatus(
            id=member.id,
            role=role,
            state=state,
            pid=member.pid,
            node=member.node,
            device=member.device,
            note=member.note or ("its node is stopping" if member.cordoned else ""),
            outdated=member.outdated,
            kv_blocks=pb.KvBlocks(**asdict(load.blocks) if load else {}),
        )
        if load:
            row.leases = load.leases
            row.requests = load.prefill_jobs if role is Role.PREFILL else load.decode_jobs
            row.link_bytes_per_s.update(load.link_bytes_per_s)
        yield row
