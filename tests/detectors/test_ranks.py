import numpy as np
import pytest

from raycd.detectors.ranks import quantiles


@pytest.mark.parametrize("shape", [(1,), (8,), (3, 1), (3, 101)])
@pytest.mark.parametrize("shares", [0.5, (0, 0.002, 0.85, 1)])
def test_quantiles_are_numpys(shape, shares):
    values = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(
        quantiles(values, shares), np.quantile(values, shares, axis=-1), strict=True
    )
