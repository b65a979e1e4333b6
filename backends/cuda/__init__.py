"""The GPU back end: it schedules the loop IR for CUDA, writes PTX, and runs that with PyCUDA."""
