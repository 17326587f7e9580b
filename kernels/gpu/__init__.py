"""The Triton kernels behind the ops, and how each is launched."""
