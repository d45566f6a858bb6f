import fit_kalman
import numpy as np
import sample_hmc
import scipy.linalg
import scipy.optimize
import scipy.special
import scipy.stats

import treadle as td


def joint_log_likelihood(parameters, measured):
    """From the covariance of all the measurements, with no filter."""
    frequency, damping, forcing, noise = parameters
    transition = scipy.linalg.expm(fit_kalman.STEP * np.array([[0, 1], [-(frequency**2), -damping]]))
    state, joint = np.eye(2), np.zeros((len(measured),) * 2)
    for i in range(len(measured)):
        later = [np.linalg.matrix_power(transition, lag) @ state for lag in range(len(measured) - i)]
        joint[i, i:] = joint[i:, i] = [x[0, 0] for x in later]
        state = transition @ state @ transition.T + np.diag([0, fit_kalman.STEP * forcing**2])
    return scipy.stats.multivariate_normal.logpdf(measured, cov=joint + noise**2 * np.eye(len(measured)))


@td.default_dtype(td.float64)
def test_the_filter_has_the_joint_likelihood_and_the_fit_is_its_maximum(tmp_path):
    positions, measured = fit_kalman.simulate()
    surprises = fit_kalman.kalman_filter(td.asarray(fit_kalman.TRUTH), td.asarray(measured[:40]))[0]
    np.testing.assert_allclose(-surprises.sum(), joint_log_likelihood(fit_kalman.TRUTH, measured[:40]), 1e-12)
    parameters = fit_kalman.fit(measured)
    loss = td.jit(lambda parameters: fit_kalman.kalman_filter(parameters, measured)[0].sum())
    best = scipy.optimize.minimize(lambda x: loss(x).item(), fit_kalman.TRUTH, method="Nelder-Mead")
    np.testing.assert_allclose(parameters, best.x, 2e-3)
    fit_kalman.plot(positions, measured, parameters, tmp_path / "fit.png")
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


@td.default_dtype(td.float64)
def test_the_chains_have_the_means_that_quadrature_gives(tmp_path):
    """With the rates integrated out, the counts are negative binomial, and two variables are left."""
    log_shape, log_mean = np.meshgrid(np.linspace(-4, 6, 300), np.linspace(-2, 5, 300))
    shape, mean, counts, hours = (
        np.exp(log_shape)[..., None],
        np.exp(log_mean)[..., None],
        sample_hmc.COUNTS,
        sample_hmc.HOURS,
    )
    likelihood = scipy.stats.nbinom.logpmf(counts, shape, shape / (shape + mean * hours)).sum(-1)
    weights = scipy.special.softmax(likelihood - (log_shape**2 + log_mean**2) / 2)[..., None]
    expected = (weights * np.dstack([shape, mean, (shape + counts) / (shape / mean + hours)])).sum((0, 1))
    td.random.seed(0)
    draws = sample_hmc.sample().numpy()
    np.testing.assert_allclose(draws.mean((0, 1)), expected, 0.015)
    sample_hmc.plot(draws, tmp_path / "draws.png")
    assert (tmp_path / "draws.png").read_bytes().startswith(b"\x89PNG")
