"""`clusterctl plan`: pool sizes for a workload, found by running it in simulation."""
