import contextlib
import faulthandler
import warnings

import pytest
import torch

from examples.integrations.ranks import Ranks

HANG_SECONDS = 150


def as_a_test(function, *args):
    torch.manual_seed(0)
    faulthandler.dump_traceback_later(HANG_SECONDS - 5)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="package")
def on_ranks():
    """Calls a module-level function in two gloo processes, which all the tests share."""
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        pytest.skip("needs torch.distributed with gloo")
    with contextlib.closing(Ranks()) as ranks:
        yield lambda function, *args: ranks.run(as_a_test, function, *args, timeout_seconds=HANG_SECONDS)
