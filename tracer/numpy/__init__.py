"""NumPy's vocabulary over immutable arrays, eager or traced, composed from the primitives.

A module joins by one starred import here. Its functions then also answer plain `numpy.*` calls,
are methods of `Array` where `ndarray` has such a method, and are listed by `make docs`.
"""

# ruff: noqa: F403

from numpy import broadcast_shapes as broadcast_shapes
from numpy import character as character
from numpy import complexfloating as complexfloating
from numpy import dtype as dtype
from numpy import e as e
from numpy import euler_gamma as euler_gamma
from numpy import flexible as flexible
from numpy import floating as floating
from numpy import generic as generic
from numpy import get_printoptions as get_printoptions
from numpy import index_exp as index_exp
from numpy import inexact as inexact
from numpy import inf as inf
from numpy import integer as integer
from numpy import issubdtype as issubdtype
from numpy import iterable as iterable
from numpy import nan as nan
from numpy import newaxis as newaxis
from numpy import number as number
from numpy import object_ as object_
from numpy import pi as pi
from numpy import printoptions as printoptions
from numpy import s_ as s_
from numpy import set_printoptions as set_printoptions
from numpy import signedinteger as signedinteger
from numpy import unsignedinteger as unsignedinteger
from numpy.exceptions import ComplexWarning as ComplexWarning

from tracer.core.array import Array
from tracer.core.errors import explain_missing as _explain_missing
from tracer.numpy import fft as fft
from tracer.numpy import lib as lib
from tracer.numpy import linalg as linalg
from tracer.numpy import methods
from tracer.numpy.bits import *
from tracer.numpy.creation import *
from tracer.numpy.cumulative import *
from tracer.numpy.datatypes import *
from tracer.numpy.elementwise import *
from tracer.numpy.floating_point import *
from tracer.numpy.functional import *
from tracer.numpy.indexing import *
from tracer.numpy.logic import *
from tracer.numpy.manipulation import *
from tracer.numpy.polynomials import *
from tracer.numpy.products import *
from tracer.numpy.rearranging import *
from tracer.numpy.reductions import *
from tracer.numpy.sets import *
from tracer.numpy.signals import *
from tracer.numpy.sorting import *
from tracer.numpy.statistics import *

ndarray = Array

methods.install(globals())
methods.install_protocols(globals())
methods.install_ufunc_methods(globals())


_explain_missing(globals())
