"""`clusterctl`, the controller that keeps Ray actors equal to the desired pools, and the store."""
