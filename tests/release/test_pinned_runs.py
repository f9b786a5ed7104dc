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
        for figure, pinned in PINNED[name].items():
            assert result(name, places)[figure] == pytest.approx(pinned, rel=5e-3), (name, figure)
