import json
from pathlib import Path

import pytest

from tests.families import write_inputs
from tests.release.pinned_runs import QUICK, result, train

PINNED = json.loads(Path(__file__).with_name("pinned_losses.json").read_text())


def test_short_runs_keep_their_losses_and_gradient_norms(pairs, tmp_path):
    places = write_inputs(tmp_path) | {"pairs": pairs, "folder": tmp_path}
    for name in QUICK:
        train(name, places)
        found, pinned = result(name, places), PINNED[name]
        assert found["losses"] == pytest.approx(pinned["losses"], rel=1e-2), name
        # Later norms magnify the rounding of another CPU or thread count.
        assert found["norms"][:2] == pytest.approx(pinned["norms"], rel=1e-2), name
