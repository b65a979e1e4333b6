"""The generators that write the kernel IR of a scheduled program for the CPU."""
