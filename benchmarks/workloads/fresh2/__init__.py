"""The second set of programs that are written with no thought for the compiler."""

from . import inference, learning, numerical, simulation

ALL = [*inference.ALL, *simulation.ALL, *numerical.ALL, *learning.ALL]
