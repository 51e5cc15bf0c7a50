from types import SimpleNamespace

import jax
import numpy as np

from remat.pipeline.programs.zeros import known_zeros


def test_only_numeric_constants_are_compared_with_zero():
    constants = [0.0, np.zeros((1, 1), np.float32), 2.0, np.zeros((), jax.dtypes.float0)]
    assert known_zeros(SimpleNamespace(constants=dict(enumerate(constants)), ops=())) == {0, 1}
