"""One worker process: both schedulers on one step loop, its links, and its metrics."""
