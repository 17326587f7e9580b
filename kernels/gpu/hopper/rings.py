"""How tiles pass from the warps that fetch them to the two groups that multiply them.

A *ring* is a pair: some slots of shared memory, and for each a barrier that says it is full and one
that says it is free. Each side counts its own turns from 0.
"""

from typing import TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Slot: TypeAlias = gl.shared_memory_descriptor
Ring: TypeAlias = gl.tuple

ROWS = gl.constexpr(64)  # that one multiplying group takes
LINE_BYTES = 128  # of a matrix in shared memory. A wider one lies as strips, one after another.
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
REGISTERS = 168  # for each thread at launch. The fetching warps then give most of theirs away.

# Triton renames these between 3.6 and 3.9.
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
gather_in = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
view = getattr(Slot, "reinterpret", None) or Slot._reinterpret


def tiles(base: Tensor, tile: list[int]) -> TensorDescriptor:
    """For the copy engine. What lies outside `base` reads as zero, and is never written."""
    layout = gl.NVMMASharedLayout(LINE_BYTES, 8 * base.itemsize, len(tile))
    return TensorDescriptor.from_tensor(base, tile, layout)


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def spread(each: int, warps: int) -> gl.BlockedLayout:
    """A vector's layout, with `each` neighbours in a thread."""
    return gl.BlockedLayout([each], [32], [warps], [0])


@gluon.jit
def halves(x: gl.tensor) -> gl.tuple:
    """The left and right columns of a product's operand or result. No thread's share changes."""
    return x.reshape([ROWS, 2, x.shape[1] // 2]).permute([0, 2, 1]).split()


@gluon.jit
def single(value: gl.tensor) -> gl.tensor:
    return gl.full([1], value, gl.int32, spread(1, gl.num_warps()))


@gluon.jit
def read(slot: Slot) -> gl.tensor:
    """The one number in a slot."""
    return gl.max(slot.load(spread(1, gl.num_warps())), 0)


@gluon.jit
def new_ring(slots: Slot, WRITERS: gl.constexpr = 1) -> Ring:
    SLOTS: gl.constexpr = slots.shape[0]
    barriers = gl.allocate_shared_memory(gl.int64, [2 * SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(barriers.index(slot), WRITERS)
        mbarrier.init(barriers.index(SLOTS + slot), 2)
    return slots, barriers


@gluon.jit
def claim(ring: Ring, turn: gl.tensor) -> gl.tuple:
    """Wait until the turn's slot is free. Returns it, and the barrier to signal when it is full."""
    SLOTS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(SLOTS + turn % SLOTS), turn // SLOTS & 1 ^ 1)
    return ring[0].index(turn % SLOTS), ring[1].index(turn % SLOTS)


@gluon.jit
def take(ring: Ring, turn: gl.tensor) -> Slot:
    """Wait until the turn's slot is full, and return it."""
    SLOTS: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % SLOTS), turn // SLOTS & 1)
    return ring[0].index(turn % SLOTS)


@gluon.jit
def free(ring: Ring, turn: gl.tensor) -> None:
    SLOTS: gl.constexpr = ring[0].shape[0]
    mbarrier.arrive(ring[1].index(SLOTS + turn % SLOTS))


@gluon.jit
def new_mailbox() -> Ring:
    """A ring of integers, by which the fetching warps name each piece of work. -1 is the end."""
    return new_ring(gl.allocate_shared_memory(gl.int32, [2, 1], PLAIN))


@gluon.jit
def next_work(Counter: gl.tensor) -> gl.tensor:
    """Claim more work. Each program began with its own number, so claims start past those."""
    return gl.num_programs(0) + gl.atomic_add(Counter, 1, sem="relaxed")


@gluon.jit
def post(mailbox: Ring, turn: gl.tensor, work: gl.tensor) -> None:
    slot, full = claim(mailbox, turn)
    slot.store(single(work))
    mbarrier.arrive(full)


@gluon.jit
def collect(mailbox: Ring, turn: gl.tensor) -> gl.tensor:
    work = read(take(mailbox, turn))
    free(mailbox, turn)
    return work
