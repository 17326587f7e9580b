"""A cluster of real dispatchers, worker cores and exchanges on a made-up clock and network."""
