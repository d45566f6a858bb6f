import pytest


@pytest.mark.peer
@pytest.mark.parametrize("seed", range(40))
def test_results_and_gradients_are_pytorchs(seed):
    pytest.importorskip("tests.fuzz.against_pytorch").check(seed)
