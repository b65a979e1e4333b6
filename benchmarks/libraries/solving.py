"""Differential equations with Diffrax, and optimisation with Optimistix and Optax."""

import diffrax
import jax
import jax.numpy as jnp
import optax
import optimistix


def _populations(rates):
    def field(t, y, rates):
        prey, hunters = y
        return jnp.stack(
            [prey * (rates[0] - rates[1] * hunters), hunters * (rates[2] * prey - rates[3])]
        )

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field), diffrax.Tsit5(), 0, 20, 0.1, jnp.array([10.0, 5.0]), rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, 50)),
        stepsize_controller=diffrax.PIDController(1e-5, 1e-6),
    ).ys  # fmt: skip


def _rates():
    return jnp.array([1.1, 0.4, 0.1, 0.4])


def diffrax_solve():
    return jax.jit(_populations), _rates()


def diffrax_grad():
    return jax.jit(jax.grad(lambda rates: _populations(rates).mean())), _rates()


def diffrax_batch():
    return jax.jit(jax.vmap(_populations)), jnp.linspace(0.8, 1.2, 256)[:, None] * _rates()


def diffrax_stiff():
    def field(t, y, damping):
        return jnp.stack([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])

    def solve(damping):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Kvaerno5(), 0, 60, 0.01, jnp.array([2.0, 0.0]), damping,
            stepsize_controller=diffrax.PIDController(1e-4, 1e-5),
        ).ys  # fmt: skip

    return jax.jit(solve), jnp.float32(50)


def diffrax_noise():
    def solve(key):
        noise = diffrax.VirtualBrownianTree(0, 5, 1e-3, (), key)
        drift = diffrax.ODETerm(lambda t, y, _: y - y**3)
        terms = diffrax.MultiTerm(drift, diffrax.ControlTerm(lambda t, y, _: 0.3, noise))
        return diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 5, 0.01, 0.5).ys

    return jax.jit(solve), jax.random.key(0)


def _rosenbrock(x, _=None):
    return jnp.sum(10 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def optimistix_fit():
    times = jnp.linspace(0, 4, 120)

    def curve(p):
        return p[0] * jnp.exp(-p[1] * times) * jnp.cos(p[2] * times) + p[3]

    def fit(data):
        solver, start = optimistix.LevenbergMarquardt(1e-5, 1e-5), jnp.array([1.0, 1.0, 2.5, 0.0])
        return optimistix.least_squares(lambda p, y: curve(p) - y, solver, start, data).value

    return jax.jit(fit), curve([2.0, 0.5, 3.0, 0.3]) + 0.01 * jnp.sin(40 * times)


def optimistix_bfgs():
    solver = optimistix.BFGS(1e-5, 1e-5)
    return jax.jit(lambda x: optimistix.minimise(_rosenbrock, solver, x).value), jnp.zeros(10)


def optimistix_root_grad():
    def residual(u, load):
        padded = jnp.pad(u, 1)
        return padded[2:] - 2 * u + padded[:-2] + load * jnp.exp(u) / 900

    def peak(load):
        solver = optimistix.Newton(1e-4, 1e-4)
        return optimistix.root_find(residual, solver, jnp.zeros(29), load).value.max()

    return jax.jit(jax.grad(peak)), jnp.float32(2)


def optax_lbfgs():
    optimiser, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(_rosenbrock)

    def step(_, carry):
        x, state = carry
        value, slope = evaluate(x, state=state)
        moves, state = optimiser.update(
            slope, state, x, value=value, grad=slope, value_fn=_rosenbrock
        )
        return optax.apply_updates(x, moves), state

    return jax.jit(lambda x: jax.lax.fori_loop(0, 60, step, (x, optimiser.init(x)))[0]), jnp.zeros(
        10
    )


ALL = [diffrax_solve, diffrax_grad, diffrax_batch, diffrax_stiff, diffrax_noise]
ALL += [optimistix_fit, optimistix_bfgs, optimistix_root_grad, optax_lbfgs]
