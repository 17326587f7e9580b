from dataclasses import replace

from baton.engine.plan import StepCosts
from tests.simulation.rig import BOTH, Rig, text


def test_a_slightly_faster_worker_does_not_leave_the_other_caches_empty():
    rig = Rig(BOTH, BOTH, BOTH, hardware={"blocks": 128})
    faster = StepCosts(((1, 0.0049), (16, 0.0059), (256, 0.058)), False, 0.0, 0.0)
    rig.hardware = replace(rig.hardware, costs=faster)
    rig.add_worker(BOTH)
    rig.wait(0.5)
    prompts = [text(101, seed) for seed in range(12)]  # more than one pool holds, and less than all
    for prompt in prompts:
        rig.complete(prompt, 1)
    assert [rig.complete(prompt, 1).cached_tokens for prompt in prompts] == [100] * 12
