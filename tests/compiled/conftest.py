import numba
import pytest

import gymbal


@pytest.fixture(params=["compiled", "plain"])
def make(request):
    """`gymbal.make`, for compiled worlds and for those that NUMBA_DISABLE_JIT=1 gives."""

    def make(*args, **kwargs):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(numba.config, "DISABLE_JIT", request.param == "plain")
            return gymbal.make(*args, **kwargs)

    return make
