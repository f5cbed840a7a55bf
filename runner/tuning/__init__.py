"""Finding faster schedules: where the time is, which to try next, and a fair race for each."""
