"""Baton: one language model served from a pool of prefill workers and a pool of decode workers."""
