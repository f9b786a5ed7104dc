"""What a command leaves behind when it is refused, signalled or loses its console."""

import json
import os
import pty
import signal
import socket
import sys
import threading
import time

import pytest

import trainer
from launch import cli
from launch.supervision.exits import exit_status
from tests.samples import checkpoint_folders, metrics
from trainer.callbacks import interruptions
from trainer.store.run_folder import RunFolder


@pytest.fixture
def config(tiny_model, pairs, tmp_path):
    def make(**changes):
        settings = {"steps": 3, "batch_size": 8, "log_every": 1, "tensorboard": False, "device": "cpu"} | changes
        return trainer.TrainConfig(model=tiny_model, train_data=(str(pairs),), output=str(tmp_path / "run"), **settings)

    return make


@pytest.fixture
def dead_console(monkeypatch):
    files = []

    def replace(kind, *streams):
        for stream in streams:
            other_end, ours = kind()
            os.close(other_end)
            files.append(open(ours, "w", buffering=1))  # noqa: SIM115
            monkeypatch.setattr(sys, stream, files[-1])

    yield replace
    monkeypatch.undo()
    for file in files:
        file.close()


class Hangup(trainer.Callback):
    def on_step(self, run):
        print("a callback's own line")
        signal.raise_signal(signal.SIGHUP)


def test_under_nohup_training_outlives_its_terminal(config, dead_console, tmp_path):
    dead_console(pty.openpty, "stdout", "stderr")
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert trainer.train(config(), [Hangup()]).status == 0
    finally:
        signal.signal(signal.SIGHUP, before)
    assert "finished at step 3" in (tmp_path / "run/train.log").read_text()


def test_a_hangup_saves(config, dead_console, tmp_path):
    dead_console(os.pipe, "stdout", "stderr")
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        outcome = trainer.train(config(), [Hangup()])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert (outcome.status, outcome.deliberate, list(checkpoint_folders(tmp_path / "run"))) == (75, True, [1])


def test_a_signal_during_an_endless_first_step_goes_to_start_ups_handler(config, monkeypatch):
    handed_on = threading.Event()

    class Endless(trainer.Callback):
        def on_start(self, run):
            signal.raise_signal(signal.SIGUSR1)
            assert handed_on.wait(30)

    monkeypatch.setattr(interruptions, "_FIRST_STEP_SECONDS", 0.01)
    before = signal.signal(signal.SIGUSR1, lambda *_: handed_on.set())
    try:
        outcome = trainer.train(config(), [Endless()])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (outcome.status, outcome.deliberate) == (75, False)  # SLURM's warning, after which the job is requeued


def test_a_reader_that_leaves_ends_only_a_listing(tiny_model, pairs, dead_console, tmp_path):
    inspect = ["inspect", str(pairs), "--model", tiny_model, "--jsonl"]
    dead_console(os.pipe, "stdout")
    assert cli.run([*inspect, "--sheet", str(tmp_path / "sheet.png")]) == 0 and (tmp_path / "sheet.png").exists()
    dead_console(os.pipe, "stdout")
    assert cli.run(inspect) == 0


def test_lost_output_is_not_success(monkeypatch, capsys):
    def write_to_a_dead_worker():
        raise BrokenPipeError

    assert exit_status(write_to_a_dead_worker) != 0
    with open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        assert cli.run(["--help"]) == 2
        monkeypatch.undo()
        with open(os.devnull, "w") as nowhere:  # so that it can be closed
            os.dup2(nowhere.fileno(), full.fileno())
    assert "standard output: No space left" in capsys.readouterr().err


def test_a_refused_command_changes_nothing(train, pairs, tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    train(data=tmp_path / "absent.tar", run="new/run", expect=2)
    assert not contents()
    train(steps=2)
    before = contents()
    train("--lr", 0.123, steps=2, expect=2)
    assert contents() == before
    train("--best-metric", "no_such_score", "--val-data", pairs, steps=2, expect=2)
    assert RunFolder(tmp_path / "run").read_status()["state"] == "finished"


def test_a_restart_before_the_first_checkpoint_scores_step_0_again(config, pairs, tmp_path):
    class Crash(trainer.Callback):
        def on_step(self, run):
            raise KeyError("crash")

    scores, unfinished_save = [], tmp_path / "run/checkpoints/partial-step-000000002"
    for seed in (0, 1):
        if seed:
            unfinished_save.mkdir(parents=True)
        with pytest.raises(KeyError):
            trainer.train(config(seed=seed, val_data=(str(pairs),)), [Crash()])
        scores += [line["loss"] for line in metrics(tmp_path / "run", "validation.jsonl")]
    assert len(scores) == len(set(scores)) == 2 and RunFolder(tmp_path / "run").read_status()["state"] == "failed"
    assert len(metrics(tmp_path / "run")) <= 1 and not unfinished_save.exists()


def test_a_killed_job_shows_as_dead(daliclip, tmp_path):
    (tmp_path / "lock").touch()
    (tmp_path / "status.json").write_text(
        json.dumps({"state": "running", "host": socket.gethostname(), "time": time.time()})
    )
    assert daliclip("status", tmp_path).out.startswith("dead: the same command resumes it")


def test_from_python_the_time_limit_counts_from_the_call(config, monkeypatch, capsys):
    assert cli.run(["train", "--model", "m", "--train-data", "d", "--output", os.devnull]) == 2
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 7200)
    assert trainer.train(config(time_limit=60, max_restarts=2)).status == 0
    assert "max_restarts has no effect from Python" in capsys.readouterr().err
