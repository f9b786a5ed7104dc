import json
import os
import shutil
import signal
import subprocess

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.samples import checkpoint_folders, encode, metrics, picture, same_weights, weights, write_jsonl, write_shard
from trainer.callbacks import standard_callbacks
from trainer.engine.run import Callback
from trainer.jobs import training


@pytest.fixture
def at_step(monkeypatch):
    """at_step(n, action) runs the action after step n of the next run."""

    def arrange(step, action):
        class Once(Callback):
            def on_step(self, run):
                if run.step == step:
                    action(run)

        def callbacks(run, extra):
            monkeypatch.setattr(training, "standard_callbacks", standard_callbacks)
            return standard_callbacks(run, [Once()])

        monkeypatch.setattr(training, "standard_callbacks", callbacks)

    return arrange


def interrupt(run):
    os.kill(os.getpid(), signal.SIGUSR1)


def column(run, name):
    return [line[name] for line in metrics(run)]


@pytest.mark.parametrize(
    "options",
    [
        "--patch-dropout 0.5 --ema-decay 0.9 --global-batch-size 16 --cycle-momentum",
        "--precision fp16 --loss-scale 4 --loss-scale-interval 2 --optimizer sgd --loss siglip",
        "--optimizer adamw8bit --freeze text --freeze-after-epochs 0.3",
    ],
)
def test_a_resumed_run_is_bit_identical(train, tmp_path, at_step, options):
    train(*options.split(), run="calm")
    at_step(3, interrupt)
    assert "stopped at step 3" in train(*options.split(), expect=75).err
    train(*options.split())
    for file in ("model", "optimizer", *["ema"] * ("ema" in options)):
        assert same_weights(tmp_path / "calm", tmp_path / "run", file)
    for name in ("step", "loss", "lr", "loss_scale"):
        assert column(tmp_path / "run", name) == column(tmp_path / "calm", name)


@pytest.mark.parametrize("victim", ["model.safetensors", "optimizer.safetensors", "state.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, tmp_path, victim):
    train("--checkpoint-every", 2, "--tensorboard")
    shutil.copytree(tmp_path / "run", tmp_path / "calm")
    path = checkpoint_folders(tmp_path / "run")[6] / victim
    data = path.read_bytes()
    path.write_bytes(
        data.replace(b'"step": 6', b'"step": 7') if victim == "state.json" else data[:-9] + b"\x55" + data[-8:]
    )
    err = train("--checkpoint-every", 2, "--tensorboard").err
    assert "step-000000006 is damaged" in err and "step-000000004" in err
    assert same_weights(tmp_path / "calm", tmp_path / "run") and column(tmp_path / "run", "step") == [1, 2, 3, 4, 5, 6]
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(column(tmp_path / "run", "loss"))


def test_changes_are_named_and_refused_unless_harmless_or_allowed(train, tmp_path, at_step, pairs):
    at_step(2, interrupt)
    train(expect=75)
    assert "--lr was 0.0005 and is now 0.1" in train("--lr", 0.1, expect=2).err
    assert "--allow-change train_data" in train(data=write_jsonl(tmp_path / "other", 49), expect=2).err
    assert "cannot be resumed" in train("--global-batch-size", 16, "--allow-change", "global_batch_size", expect=2).err
    moved = shutil.copytree(pairs.parent, tmp_path / "moved") / pairs.name
    train("--lr", 0.001, "--allow-change", "lr", "--batch-size", 4, "--keep-last", 1, data=moved)
    assert column(tmp_path / "run", "samples")[-1] == 48


def test_a_finished_run_is_extended_only_by_a_new_schedule(train, tmp_path, at_step, daliclip):
    train()
    assert "finished at step 6" in daliclip("train", tmp_path / "run/resolved.yaml").err
    assert "--new-schedule" in train("--allow-change", "steps", steps=10, expect=2).err
    longer = ["--new-schedule", "--schedule", "linear", "--warmup", 0, "--lr", 0.004]
    at_step(8, interrupt)
    train(*longer, steps=10, expect=75)
    train(*longer, steps=10)
    assert column(tmp_path / "run", "lr")[6:] == pytest.approx([0.004, 0.003, 0.002, 0.001])


def test_a_fork_takes_the_whole_state_and_can_skip_batches(train, tmp_path, at_step):
    seen = []
    at_step(5, lambda run: seen.append(run.batches[0].samples.tolist()))
    train("--checkpoint-every", 2)
    fork = ["--resume-from", checkpoint_folders(tmp_path / "run")[2]]
    train(*fork, run="same")
    assert same_weights(tmp_path / "run", tmp_path / "same")
    at_step(3, interrupt)
    train(*fork, "--skip-batches", 1, run="skipped", expect=75)
    at_step(4, lambda run: seen.append(run.batches[0].samples.tolist()))
    train(*fork, "--skip-batches", 1, run="skipped")
    assert seen[0] == seen[1] and column(tmp_path / "skipped", "step") == [3, 4, 5, 6]


def test_the_last_the_milestones_and_the_best_are_kept(train, tmp_path, pairs):
    other = write_jsonl(tmp_path / "other", 9)
    keeping = [
        "--checkpoint-every",
        1,
        "--keep-last",
        1,
        "--keep-every",
        5,
        "--keep-best",
        2,
        "--best-metric",
        "small/loss",
    ]
    train(
        *keeping,
        "--val-data",
        f"all={pairs}",
        f"small={other}",
        "--keep-overlap",
        "--val-every",
        2,
        "--lr",
        0.03,
        steps=12,
    )
    lines = metrics(tmp_path / "run", "validation.jsonl")
    assert [(line["step"], line["samples"]) for line in lines] == [
        (step, n) for step in range(0, 13, 2) for n in (50, 9)
    ]
    best = [line["step"] for line in sorted(lines[3::2], key=lambda line: line["loss"])[:2]]
    assert set(checkpoint_folders(tmp_path / "run")) == {5, 10, 12, *best}
    assert (tmp_path / "run/best").resolve() == checkpoint_folders(tmp_path / "run")[best[0]]


def test_validation_changes_nothing_and_survives_a_stop(train, tmp_path, pairs, monkeypatch):
    from trainer.evaluation.report import Evaluation

    train("--ema-decay", 0.5, run="calm")
    options = ["--ema-decay", 0.5, "--val-data", pairs, "--val-every", 3]
    calls, batches = [], Evaluation.batches

    def interrupted_at_the_ninth(evaluation):
        for batch in batches(evaluation):
            calls.append(1)
            if len(calls) == 9:
                interrupt(None)
            yield batch

    monkeypatch.setattr(Evaluation, "batches", interrupted_at_the_ninth)
    train(*options, expect=75)
    assert len(calls) == 9
    train(*options)
    assert [line["step"] for line in metrics(tmp_path / "run", "validation.jsonl")] == [0, 3, 6]
    assert same_weights(tmp_path / "calm", tmp_path / "run")


def test_time_triggers_checkpoints_and_the_limit(train, tmp_path):
    train("--checkpoint-minutes", 1e-9, run="timed", steps=30)
    assert len(checkpoint_folders(tmp_path / "timed")) == 3
    assert "time limit" in train("--time-limit", 1e-6, expect=75).err
    assert list(checkpoint_folders(tmp_path / "run")) == [1]


def test_too_many_skipped_steps_stop_the_run(train, tmp_path, at_step):
    at_step(2, lambda run: run.state.weights["logit_scale"].register_hook(lambda gradient: gradient * torch.inf))
    err = train("--max-skipped-steps", 3, "--checkpoint-every", 2, steps=20, expect=3).err
    assert "step 3 was skipped" in err and "3 steps in a row" in err
    assert column(tmp_path / "run", "grad_norm")[2:] == [None] * 3
    assert same_weights(checkpoint_folders(tmp_path / "run")[2], checkpoint_folders(tmp_path / "run")[5])


def test_non_finite_weights_are_never_saved(train, tmp_path, at_step):
    at_step(4, lambda run: run.state.weights["visual.proj"].data.fill_(torch.nan))
    assert "visual.proj is not finite" in train("--checkpoint-every", 2, expect=3).err
    assert list(checkpoint_folders(tmp_path / "run")) == [2]


def test_a_full_disk_harms_no_earlier_checkpoint(train, tmp_path):
    (disk := tmp_path / "run").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=15m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("cannot mount a small disk")
    try:
        err = train("--checkpoint-every", 2, "--keep-last", 1, expect=3).err
        assert "No space left" in err and "Earlier checkpoints are intact" in err
        assert [path.name for path in (disk / "checkpoints").iterdir()] == ["step-000000002"] and weights(disk)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_bad_samples_are_listed_and_too_many_stop_the_run(train, tmp_path):
    shard = write_shard(tmp_path / "0.tar", [b"" if number % 2 else encode(picture(number)) for number in range(16)])
    assert "--max-bad-share" in train(data=shard, steps=12, expect=2).err
    assert 0 < max(checkpoint_folders(tmp_path / "run")) < 12
    train("--max-bad-share", 0.6, data=shard, steps=12)
    listed = metrics(tmp_path / "run", "bad_samples.jsonl")
    assert sorted((line["file"], int(line["key"])) for line in listed) == [(str(shard), n) for n in range(1, 16, 2)]
    assert column(tmp_path / "run", "bad_samples")[-1] == 48


def test_a_loss_at_chance_is_reported(train, tmp_path):
    shard = write_shard(tmp_path / "0.tar", [encode(picture(0))])
    assert train("--log-every", 50, "--batch-size", 2, data=shard, steps=250).err.count("at chance") == 1


def test_a_job_on_another_node_keeps_its_folder_while_its_heart_beats(train, tmp_path, monkeypatch):
    import threading
    import time

    from trainer.store import lock

    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/lock").touch()

    def beat():
        (tmp_path / "beat").write_text(
            json.dumps({"state": "running", "host": "elsewhere", "pid": 1, "time": time.time()})
        )
        (tmp_path / "beat").replace(tmp_path / "run/status.json")

    beat()
    stopped = threading.Event()
    heart = threading.Thread(target=lambda: [beat() for _ in iter(lambda: stopped.wait(0.1), True)])
    heart.start()
    try:
        assert "process 1 on elsewhere" in train(expect=2).err
    finally:
        stopped.set()
        heart.join()
    train(steps=1)


def test_somebody_elses_files_are_not_overwritten(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/validation.jsonl").write_text("mine")
    assert "would overwrite its validation.jsonl" in train(expect=2).err
    assert (tmp_path / "run/validation.jsonl").read_text() == "mine"
