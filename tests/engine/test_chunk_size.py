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
