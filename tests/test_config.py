"""Options by their names in JAX."""

import subprocess
import sys

import numpy as np
import pytest

import tracer
import tracer.numpy as tnp
from tracer import config, jit


@pytest.fixture
def option():
    names = []
    yield lambda name, value: (names.append(name), config.update(name, value))
    for name in names:
        config.update(name, None if "precision" in name else False)


def test_a_switch_holds_until_it_is_turned_off(option):
    logarithm = jit(tnp.log)
    assert np.isnan(logarithm(-1.0))
    option("jax_debug_nans", True)
    with pytest.raises(FloatingPointError, match="log"):
        logarithm(-1.0)
    assert config.jax_debug_nans is True
    option("jax_debug_nans", False)
    assert np.isnan(logarithm(-1.0))
    option("jax_disable_jit", True)
    assert jit(lambda x: 1 if x > 0 else 2)(1.0) == 1


def test_a_bad_value_leaves_the_old_one(option):
    option("jax_default_matmul_precision", "high")
    with pytest.raises(ValueError, match="precision must be"):
        config.update("jax_default_matmul_precision", "low")
    assert "tf32=True" in str(tracer.make_jaxpr(tnp.dot)(*np.ones((2, 2, 2), np.float32)))


def test_compiles_are_logged(option, caplog):
    option("jax_log_compiles", True)
    jit(lambda x: x + 1)(1)
    assert "compiling `<lambda>`" in caplog.text


def test_what_cannot_be_honoured_raises():
    config.update("jax_enable_x64", True)
    config.update("jax_platform_name", tracer.default_backend())
    with pytest.raises(ValueError, match="TRACER_DEFAULT_FLOAT"):
        config.update("jax_enable_x64", False)
    with pytest.raises(RuntimeError, match="already in use"):
        config.update("jax_platform_name", "gpu:7")
    with pytest.raises(AttributeError, match="one of the options"):
        config.update("jax_magic", True)


def test_a_program_may_choose_its_platform_and_import_distributions_as_modules():
    program = (
        "import tracer; tracer.config.update('jax_platforms', 'cuda,cpu')\n"
        "import tracer.scipy.stats.norm as norm; from tracer.scipy.stats.t import cdf\n"
        "print(tracer.default_backend(), norm.cdf(0.0), cdf is tracer.scipy.stats.t.cdf)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "gpu 0.5 True\n"
