"""A strict stand-in for the CUDA driver, over which PyCUDA runs real PTX without a card.

`python -m tests.standin` builds it, installs PyCUDA if that is missing, and prints the folder to
put on LD_LIBRARY_PATH. It is test equipment: no time that it takes means anything.

    driver/  the driver's API: contexts, streams, graphs, copies and launches
    ptx/     decodes PTX into instructions, and gives each its meaning
    device/  runs a grid, and checks memory for bounds and races

Work waits in its stream until a call waits for it or queries it, so a missing wait gives wrong
results, and a host that only watches mapped memory sees nothing happen. Blocks run one at a time.
Two accesses race unless a barrier lies between them, both are atomic or volatile, or both store
the same value; a fence orders nothing. Behind a programmatic edge of a graph, a thread must pass
`griddepcontrol.wait` before it writes, or reads what the kernels before it wrote. A fault is
printed as one line.

It reads these when CUDA is initialised:

    STANDIN_DEVICES=2        how many devices there are
    STANDIN_CAPABILITY=9.0   their compute capability
    STANDIN_BACKWARDS=0      1 runs blocks and threads from the last to the first
"""
