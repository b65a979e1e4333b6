"""The CPU target: schedules for vectors, caches and threads, and the runtime."""
