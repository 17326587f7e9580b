"""The decode role: its scheduler, its side of the hand-off, and speculation."""
