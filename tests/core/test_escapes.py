"""A value that is being differentiated must not become a constant inside another library without a word."""

import cmath
import logging
import math
import os
import subprocess
from math import exp

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.optimize
import scipy.special
import scipy.stats
from matplotlib.figure import Figure

import treadle as td
from tests.support.helpers import close, python_command, run_python

X = np.array([0.5, 1.5, 2.25])


def through_a_buffer(write):
    def function(x):
        buffer = np.zeros(3)
        write(buffer, x)
        return buffer

    return function


def assign(buffer, x):
    buffer[:] = x


CUTS = {
    "logsumexp": (lambda x: scipy.special.logsumexp(x), "scipy"),
    "a Python float back": (lambda x: scipy.linalg.norm(x), "scipy"),
    "a Python float out": (lambda x: scipy.integrate.quad(math.sin, 0, x[0])[0], "scipy"),
    "an intermediate": (lambda x: scipy.stats.norm.logpdf(2 * x), "scipy"),
    "BLAS": (lambda x: scipy.linalg.blas.ddot(x, x), "constant"),
    "a method": (lambda x: X.dot(x), "constant"),
    "a list": (lambda x: np.array([x[0], x[1]]), "numpy"),
    "vectorize": (lambda x: np.vectorize(math.sin)(x), "numpy"),
    "an imported name": (lambda x: exp(x[0]), "math module"),
    "beside float": (lambda x: math.exp(x[0]) + 0 * float(x[1]), "math module"),
    "cmath": (lambda x: cmath.exp(x[0]).real, "cmath module"),
    "assignment": (through_a_buffer(assign), "assignment"),
    "copyto": (through_a_buffer(np.copyto), "np.copyto"),
    "at": (through_a_buffer(lambda buffer, x: np.add.at(buffer, [0, 1, 2], x)), "np.add"),
}


@pytest.mark.parametrize("transform", [td.grad, lambda f: lambda x: td.jvp(f, (x,), (x,))], ids=["grad", "jvp"])
@pytest.mark.parametrize("name", CUTS)
def test_a_cut_gradient_warns(name, transform):
    function, reader = CUTS[name]
    with pytest.warns(UserWarning, match=reader):
        transform(lambda x: td.sum(function(x) + x.sum()))(X)


def test_a_librarys_function_handed_to_a_transform_warns():
    with pytest.warns(UserWarning, match="through scipy"):
        td.jvp(scipy.special.logsumexp, (X,), (X,))


@pytest.mark.peer
@pytest.mark.parametrize("name", ["from_dlpack", "as_tensor"])
def test_a_gradient_cut_by_torch_warns(name):
    import torch

    convert = getattr(torch, name)
    with pytest.warns(UserWarning, match="through (torch|a compiled function)"):
        td.grad(lambda x: (td.from_dlpack(convert(x).exp()) + x).sum())(X)


def test_scipy_with_the_array_api_warns_only_where_it_leaves_it():
    code = """
        import pytest, scipy.special, warnings
        x = np.array([0.5, 1.5])
        with pytest.warns(UserWarning, match="through scipy"):
            td.grad(lambda x: (scipy.special.j0(x) + x).sum())(x)
        warnings.simplefilter("error")
        np.testing.assert_allclose(td.grad(lambda x: scipy.special.logsumexp(x))(x), scipy.special.softmax(x))
        np.testing.assert_allclose(td.grad(lambda x: scipy.special.gammaln(x).sum())(x), scipy.special.digamma(x))
    """
    subprocess.run(python_command(code), env=os.environ | {"SCIPY_ARRAY_API": "1"}, check=True)


@pytest.mark.parametrize("read", [float, complex, print, str, bytes, np.asarray, np.array, np.float32, math.isnan])
def test_a_conversion_that_the_user_wrote_is_quiet(read):
    log = []

    def function(x):
        loss = (x * x).sum()
        for _ in range(20):  # until Python has specialised the call
            log.append(read(loss))
        return loss

    close(td.grad(function)(X), 2 * X)


def test_logging_is_quiet():
    log, history = [], np.zeros(1)

    def function(x):
        loss = (x * x).sum()
        history[0] = loss
        log.append([loss.item(), x.tolist(), x.numpy(), f"{loss:.2f}", "%f" % loss, list(map(float, x))])  # noqa: UP031
        log.append([np.argmax(x), np.allclose(x, X), scipy.stats.describe(td.stop_gradient(x)), math.pi])
        log.append(scipy.special.logsumexp(td.asarray(X)))
        logging.getLogger(__name__).warning("%f", loss)
        np.testing.assert_allclose(x, X)
        Figure().subplots().plot(x)
        return loss

    close(td.grad(function)(X), 2 * X)


def test_plotting_on_the_way_is_quiet_and_so_is_any_library_once_the_result_is_made():
    def function(x):
        Figure().subplots().plot(x)
        np.testing.assert_allclose(x, X)
        loss = (2 * x * x).sum() / math.sqrt(4) + 0 * float(x[0])
        return loss, scipy.stats.describe(x).mean

    close(td.grad(function, has_aux=True)(X)[0], 2 * X)


def test_code_with_no_source_is_judged_by_the_names_in_its_function():
    code = """
        import math, warnings
        with warnings.catch_warnings(record=True) as caught:
            td.grad(lambda x: math.exp(x) * x)(1.0)
            td.grad(lambda x: x * math.sqrt(2) if float(x) > 0 else x)(1.0)
            td.grad(lambda x: (x * np.asarray(x)).sum())(td.ones(2))
        print([str(warning.message)[:15] for warning in caught])
    """
    assert run_python(code) == "['The math module']"


def test_a_library_may_call_a_function_that_logs():
    def function(x):
        root = scipy.optimize.brentq(lambda t: t - float(x[0]), 0, 1)
        return root * x.sum()

    close(td.grad(function)(X), np.full(3, X[0]))


@pytest.mark.parametrize(
    ("function", "slope"),
    [(scipy.special.logsumexp, scipy.special.softmax), (scipy.special.gammaln, scipy.special.digamma)],
)
def test_a_custom_rule_may_use_a_library(function, slope):
    wrapped = td.custom_vjp(lambda x: td.asarray(function(x)))
    wrapped.defvjp(lambda x: (wrapped(x), x), lambda x, cotangent: (cotangent * td.asarray(slope(x)),))
    close(td.grad(lambda x: wrapped(x).sum())(X), slope(X))
