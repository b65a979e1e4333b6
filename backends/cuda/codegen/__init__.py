"""The generators that write the kernel IR and the PTX of a scheduled program."""
