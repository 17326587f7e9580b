import pytest

from baton.engine.chunk_size import ChunkSizer
from baton.engine.plan import StepCosts
from baton.engine.step import Step
from baton.protocol.settings.worker import TargetSettings

# Like a mixture of experts: a step costs more as it reaches more of them, before arithmetic counts.
COSTS = StepCosts(((32, 0.009), (256, 0.012), (512, 0.014), (8192, 0.082)), True, 1e-7, 1e-10)


@pytest.mark.parametrize(("context_tokens", "protected"), [(10_000, True), (40_000, False)])
def test_streams_are_protected_only_if_a_useful_chunk_fits_beside_them(context_tokens, protected):
    sizer = ChunkSizer(COSTS, TargetSettings(gap_s=0.015), 8192)
    step = Step(streams=24, tokens=24, context_tokens=context_tokens)
    assert sizer.predict_s(step) < 0.015
    assert sizer.protects(step, backlog_tokens=5000) == protected


@pytest.mark.parametrize(
    ("short_step_s", "chunks"),
    [(0.021, [2048] * 11 + [1472]), (0.030, [8192, 6144, 4096, 2048, 2048, 1472])],
)
def test_a_lone_prompt_takes_short_steps_unless_they_are_wasteful(short_step_s, chunks):
    costs = StepCosts(((2048, short_step_s), (8192, 0.082)), True, 1e-7, 1e-10)
    sizer, left, taken = ChunkSizer(costs, TargetSettings(), 8192), 24_000, []
    while left:
        taken.append(min(left, sizer.budget(1, left)))
        left -= taken[-1]
    assert taken == chunks


@pytest.mark.parametrize(("start", "count"), [(4000, 496), (20_000, 74), (40_000, 37)])
def test_a_chunk_is_priced_by_the_kernel_that_its_step_takes(start, count):
    costs = StepCosts(((512, 0.009), (8192, 0.2)), True, 0, 1e-9, 320, 2e-9)
    sizer = ChunkSizer(costs, TargetSettings(gap_s=0.015), 8192)
    assert sizer.room(Step(streams=16, tokens=16), start, 8192) == count
