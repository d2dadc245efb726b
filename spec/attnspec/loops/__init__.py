"""Training and decoding: schedules, losses, caches and searches."""
