import numpy as np
import pytest

from alexnet_cupy.backends.interface import relative_error
from alexnet_cupy.checks.findings import Finding
from tests.nets import assert_close


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_fails_every_comparison(bad):
    good, spoilt = np.ones(1000), np.r_[np.ones(999), bad]
    for pair in ((spoilt, good), (good, spoilt), (spoilt, spoilt)):
        assert Finding.within("", relative_error(*pair), 1e9).status == "failed"
        with pytest.raises(AssertionError):
            assert_close(*({"a": {"weight": good}, "b": {"weight": good, "bias": bias}} for bias in pair), 1e9)


def test_shapes_do_not_broadcast_and_zero_matches_only_zero():
    assert relative_error(np.ones(3), np.ones((1, 3))) == np.inf
    assert relative_error([1e-30], [0]) == np.inf
    assert relative_error([0], [0]) == 0
