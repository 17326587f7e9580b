"""Settings that the controller reads."""

from baton.protocol.settings.section import Section


class PlacementSettings(Section):
    share_gpu: bool = True
    """On a single GPU, run both roles in one worker with one copy of the weights."""


class ClusterSettings(Section):
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A hub name or a folder."""
    placement: PlacementSettings = PlacementSettings()
