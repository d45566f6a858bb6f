import fit_ode
import numpy as np
import scipy.integrate
import scipy.optimize

import treadle as td
from tests.support.helpers import close

TIMES = fit_ode.STEP * np.arange(1, fit_ode.STEPS + 1)


def scipy_solution(rates):
    def slope(_, y):
        return y * [rates[0] - rates[1] * y[1], rates[3] * y[0] - rates[2]]

    return scipy.integrate.solve_ivp(slope, (0, TIMES[-1]), fit_ode.START, t_eval=TIMES, rtol=1e-10, atol=1e-10).y.T


def test_the_solver_matches_scipy():
    close(fit_ode.solve(td.asarray(fit_ode.TRUE_RATES)), scipy_solution(fit_ode.TRUE_RATES), 1e-4)


def test_the_fit_is_the_least_squares_one_and_is_drawn(tmp_path):
    counts = fit_ode.noisy_counts()
    rates = fit_ode.fit(counts)
    best = scipy.optimize.least_squares(
        lambda rates: np.log(scipy_solution(rates)[:: fit_ode.STEPS_PER_COUNT] / counts).ravel(), fit_ode.TRUE_RATES
    )
    np.testing.assert_allclose(rates, best.x, rtol=1e-3)
    fit_ode.plot(counts, rates, tmp_path / "fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
