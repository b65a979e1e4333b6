import ctypes
import signal
import threading

import numpy as np
import pytest

from tests.backends.runtime.programs import caller, executable, fail, flat_call
from tracer.core.array import Concrete
from tracer.core.dtypes import BOOL, FLOAT32, INT64
from tracer.core.graph import Type

either_length = pytest.mark.parametrize("is_long", [False, True])


@either_length
def test_a_callback_keeps_its_operands_and_fills_the_results(is_long):
    types = [Type((2, 3), FLOAT32), Type((), BOOL), Type((0, 2), INT64)]
    kept = []

    def function(x, flag, empty):
        kept.append(x)
        return np.asfortranarray(x + 1), ~flag, empty

    x = np.arange(6, dtype=FLOAT32).reshape(2, 3)
    call = flat_call(caller(function, types, types, is_long=is_long))
    results = call(x, np.array(False), np.zeros((0, 2), INT64))
    x[:] = 0
    assert [result.tolist() for result in results] == [[[1, 2, 3], [4, 5, 6]], True, []]
    assert kept[0].tolist() == [[0, 1, 2], [3, 4, 5]]


@either_length
def test_an_exception_reaches_the_caller(is_long):
    x = Concrete(np.ones(2))
    with pytest.raises(RuntimeError, match="callback failed"):
        flat_call(caller(fail, [x.type], is_long=is_long), (0,))(x)
    assert x.tolist() == [1, 1]


@either_length
def test_a_callback_may_call_its_own_program(is_long):
    def factorial(n):
        return [n * call(np.array(n - 1))[0] if n else np.array(1)]

    scalar = [Type((), INT64)]
    call = flat_call(caller(factorial, scalar, scalar, is_long=is_long, arena_bytes=64))
    assert call(np.array(5)) == [120]


def polling_until_set(flag):
    def body(k, pointers, arena):
        with k.forever():
            status = k.call("tracer_poll", result=INT64)
            k.finish_if(status.differs(0), status)
            word = k.bitcast(k.constant(ctypes.addressof(flag)), pointers.dtype)
            k.leave_if(k.atomic("load", word).differs(0))

    return flat_call(executable(body, is_long=True))


def test_ctrl_c_stops_a_loop_that_polls():
    flag = ctypes.c_int64()
    call = polling_until_set(flag)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            call()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_a_loop_that_polls_lets_other_threads_run():
    flag = ctypes.c_int64()
    call = polling_until_set(flag)
    threading.Timer(0.02, setattr, (flag, "value", 1)).start()
    assert call() == []
