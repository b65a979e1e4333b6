"""Each example is run as a user runs it, and judged by what it prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path):
    """Run an example in an empty folder, and give the lines that it prints."""

    def run(name, *options, **environment):
        finished = subprocess.run(
            [sys.executable, "-W", "error::RuntimeWarning", EXAMPLES / f"{name}.py", *options],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.splitlines()

    return run


def numbers(line):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*(?:e[-+]\d+)?", line)]


def is_picture(path):
    return path.read_bytes().startswith(b"\x89PNG")


def test_every_example_has_a_test():
    assert {f"test_{script.stem}" for script in EXAMPLES.glob("*.py")} <= set(globals())


def test_basics(run, tmp_path):
    expected = "Results: [11, 17], [12, 18]; (-1, -1), (4, 3), (nan, nan); [2, 4, 6]"
    assert run("basics")[-1] == expected
    (picture,) = tmp_path.iterdir()
    assert "sqrt" in picture.read_text("utf-8")


def test_linear_regression(run, tmp_path):
    x = np.stack([np.ones(10), np.arange(10)], axis=1)
    y = np.array([1, 1.3, 3.1, 2, 5, 6.3, 6.6, 7.4, 8, 9])
    w = np.zeros(2)
    costs = []
    for _ in range(10):
        errors = x @ w - y
        costs.append(errors @ errors)
        w -= 0.001 * 2 * errors @ x

    assert numbers(run("linear_regression")[-1]) == pytest.approx(costs, abs=1e-6)
    assert is_picture(tmp_path / "linear_regression.png")


def test_logistic_regression(run):
    finite_steps, steps, accuracy = numbers(run("logistic_regression")[-1])
    assert finite_steps == steps == 10_000
    assert accuracy == 1


def test_cosine(run, tmp_path):
    (loss,) = numbers(run("cosine")[-1])
    assert 0 < loss < 2e-3
    assert is_picture(tmp_path / "cosine.png")


def test_softmax_regression(run, mnist_dir):
    expected = [0.09872, 0.84145, 0.86133, 0.87055, 0.87722, 0.88168, 0.88545, 0.8884, 0.8906]
    accuracies = numbers(run("softmax_regression", MNIST_DIR=str(mnist_dir))[-1])
    assert accuracies == pytest.approx(expected, abs=2e-4)


def test_mnist_mlp(run, mnist_dir):
    (percent,) = numbers(run("mnist_mlp", MNIST_DIR=str(mnist_dir))[-1])
    assert percent >= 93


def test_autoencoder(run, mnist_dir, tmp_path):
    options = "--epochs=3", "--examples=6000", "--noise=0.2"
    first, second, third = numbers(run("autoencoder", *options, MNIST_DIR=str(mnist_dir))[-1])
    assert 0.25 > first > second > third
    assert third < 0.18  # Grey pictures would give 0.23.
    assert is_picture(tmp_path / "autoencoder.png")


@pytest.mark.parametrize(
    ("name", "options", "least"), [("mnist_cnn", [], 90), ("mnist_plain", ["--plain"], 75)]
)
def test_mnist_cnn(name, options, least, run, mnist_dir, tmp_path):
    """Sixty steps. The whole run takes minutes."""
    lines = run("mnist_cnn", "--epochs=2", "--examples=4608", *options, MNIST_DIR=str(mnist_dir))
    assert numbers(lines[-1])[0] >= least
    assert len((tmp_path / f"{name}.csv").read_text().splitlines()) == 3
    assert is_picture(tmp_path / f"{name}.png")


def test_demo(run):
    lines = run("demo")
    ours, by_hand = (numbers(line) for line in lines if line.startswith(("tracer", "NumPy")))
    loss, percent, *_ = ours
    assert loss == pytest.approx(by_hand[0], rel=0.01)
    assert percent >= 98


def test_ode_fit(run, tmp_path):
    *_, losses, true_rates, fitted_rates = map(numbers, run("ode_fit"))
    assert fitted_rates == pytest.approx(true_rates, rel=0.05)
    assert losses[-1] == pytest.approx(0.05**2, rel=0.4)  # What is left is the noise.
    assert is_picture(tmp_path / "ode_fit.png")


def test_gaussian_process(run, tmp_path):
    *_, (first, last, _), (_, length, noise), (covered,) = map(numbers, run("gaussian_process"))
    assert last < first - 20
    assert 0.5 < length < 1.5
    assert noise == pytest.approx(0.2, rel=0.2)
    assert covered >= 90
    assert is_picture(tmp_path / "gaussian_process.png")


def test_hmc(run):
    assert numbers(run("hmc")[-1]) == pytest.approx([0, 0.5, 1, 1.5], abs=0.04)
