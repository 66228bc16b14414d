import gc

import pytest

from experiments.console import importing


def test_the_collector_runs_again_after_a_failed_import():
    with pytest.raises(ImportError), importing():
        import no_such_module  # noqa: F401
    assert gc.isenabled()
