"""The prefill role: its scheduler, and its side of the hand-off."""
