"""Models: what a checkpoint is, and its forward pass. Resolving one imports no torch."""
