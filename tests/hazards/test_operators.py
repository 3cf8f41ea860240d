"""A few of torch's operator samples, chosen for their odd schemas. `operators.py` runs them all."""

import json
import subprocess
import sys

import pytest

NAMES = """
    addmm as_strided_scatter bernoulli cat cumprod fft.rfft index_put linalg.eigh linalg.qr lu_unpack
    masked_scatter multinomial native_batch_norm native_layer_norm nonzero normal prod randn_like
    scatter_reduce sort split unsafe_split var_mean view_as_complex _batch_norm_with_update
    _native_batch_norm_legit nn.functional.conv2d nn.functional.ctc_loss nn.functional.dropout
    nn.functional.embedding nn.functional.embedding_bag nn.functional.fractional_max_pool2d
    nn.functional.gelu nn.functional.instance_norm nn.functional.logsigmoid nn.functional.max_pool2d
    nn.functional.rrelu nn.functional.scaled_dot_product_attention
"""


def test_operator_samples_match_plain_autograd(device, pytestconfig):
    pytest.importorskip("expecttest")
    names = NAMES.split()
    command = [sys.executable, "-m", "tests.hazards.operators", "--samples=4", f"--device={device}", *names]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)["counts"]
    assert counts["operators"] >= len(names)
    assert min(counts["recomputed"], counts["offloaded"]) > 0.7 * counts["samples"]
