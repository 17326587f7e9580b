"""The runner: it turns step plans into work on a device."""
