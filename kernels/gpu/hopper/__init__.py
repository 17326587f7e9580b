"""The two kernels that arithmetic bounds, in Triton's Gluon dialect, for compute capability 9.0.

In each program some warps only fetch tiles into shared memory, while two groups of four multiply.
"""
