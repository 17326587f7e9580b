"""`clusterctl bench`: workloads, and what a server makes of them."""
