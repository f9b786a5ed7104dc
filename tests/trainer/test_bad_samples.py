from collections import Counter
from types import SimpleNamespace

from dali_pipe.feed.feed import BadSample
from dali_pipe.feed.layout import Layout
from trainer.callbacks.bad_samples import BadSamples
from trainer.store.run_folder import RunFolder


def test_a_long_good_past_does_not_hide_a_bad_patch(tmp_path):
    stops = []
    run = SimpleNamespace(
        step=0,
        store=RunFolder(tmp_path),
        counts=Counter(),
        data=SimpleNamespace(relations=None, layout=Layout()),
        is_logging=True,
        ranks=SimpleNamespace(is_first=True, gather=lambda value: [value]),
        config=SimpleNamespace(max_bad_share=0.05),
        plan=SimpleNamespace(global_batch=10_000),
        request_stop=lambda status, message: stops.append(run.step),
    )
    callback = BadSamples()
    callback.on_start(run)
    for step in range(1, 1006):
        bad = [BadSample("0.tar", "a", "empty file")] * (3000 if step > 1000 else 0)
        run.step, run.batches = step, [SimpleNamespace(bad=bad, rescued=[], bad_negatives=[])]
        callback.on_step(run)
    assert stops and 1000 < stops[0] <= 1003 and run.counts["bad_samples"] == 15_000
