"""A device that computes nothing, and takes as long over it as measured costs say."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from baton.engine.plan import Hardware, StepPlan, StepResult, TokenMask, attended_pairs
from baton.simulation.timeline import Timeline


class Device:
    """A runner and a copier. A subclass that keeps KV overrides `compute` and `copy_block`.

    Waiting for a step cannot stop the timeline. It moves the step thread's own `clock` ahead
    instead, and whatever that thread then does is dated by it.
    """

    def __init__(self, timeline: Timeline, hardware: Hardware) -> None:
        self.timeline = timeline
        self.hardware = hardware
        self.blocks = hardware.host_blocks
        self.wake: Callable[[], None] = lambda: None
        self._thread_s = 0.0
        self._free_s = 0.0  # when the launched steps will have ended
        self._plan = StepPlan()

    def clock(self) -> float:
        return max(self._thread_s, self.timeline.now)

    def forward(self, plan: StepPlan) -> None:
        self._plan = plan

    def sample(self, masks: Mapping[int, TokenMask]) -> "_Pending":
        segments = self._plan.segments
        device_s = self.hardware.costs.seconds(
            sum(count for _, _, count, _ in segments),
            sum(start + 1 for _, start, count, _ in segments if count == 1),
            sum(attended_pairs(start, count) for _, start, count, _ in segments if count > 1),
        )
        self._free_s = max(self._free_s, self.clock()) + device_s
        tokens = self.compute(self._plan, self._free_s)
        return _Pending(self, self._free_s, StepResult(tokens, {}, {}, device_s))

    def wait_until(self, time_s: float) -> None:
        self._thread_s = max(self._thread_s, time_s)

    def compute(self, plan: StepPlan, ends_s: float) -> list[int]:
        return [0] * sum(segment.samples for segment in plan.segments)

    def copy_block(self, source: int, target_device: "Device", target: int) -> None:
        """The host tier's blocks are numbered on from the device's."""

    def to_host(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._copy(device_blocks, [self.hardware.blocks + b for b in host_blocks])

    def to_device(self, device_blocks: list[int], host_blocks: list[int]) -> Future[None]:
        return self._copy([self.hardware.blocks + b for b in host_blocks], device_blocks)

    def _copy(self, sources: list[int], targets: list[int]) -> Future[None]:
        future: Future[None] = Future()

        def land() -> None:
            for source, target in zip(sources, targets, strict=True):
                self.copy_block(source, self, target)
            future.set_result(None)
            self.wake()

        copy_s = len(sources) * self.hardware.block_bytes / self.hardware.host_bytes_per_s
        self.timeline.at(self.clock() + copy_s, land)
        return future


@dataclass(frozen=True, slots=True)
class _Pending:
    device: Device
    ends_s: float
    outcome: StepResult

    def result(self) -> StepResult:
        self.device.wait_until(self.ends_s)
        return self.outcome
