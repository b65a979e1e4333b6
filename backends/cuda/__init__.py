"""The GPU back end: schedules for CUDA, and in `runtime/` what runs them through PyCUDA."""
