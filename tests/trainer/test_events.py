"""What callbacks hear and add, and how a troubled run ends."""

import shutil
import signal
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from dali_pipe.base.errors import InputError
from dali_pipe.storage import fs
from tests.samples import checkpoint_folders, encode, metrics, picture, write_shard
from tests.trainer.hooked import hooks, run_in, stop_after
from trainer.engine import speed
from trainer.runtime.peak_flops import peak_tflops


@pytest.fixture
def held_out(tmp_path):
    return (str(write_shard(tmp_path / "0.tar", [encode(picture(number)) for number in range(3)])),)


def validated(folder):
    return [line["step"] for line in metrics(folder / "run", "validation.jsonl")]


def overflowing(is_bad):
    def on_start(run):
        scale = run.state.weights["logit_scale"]
        scale.register_hook(lambda gradient: gradient * torch.inf if is_bad(run.step + 1) else gradient)

    return hooks(on_start=on_start)


def test_events_come_in_order_and_once_and_carry_users_figures(tmp_path, held_out, capsys):
    heard, on_disk = [], []

    def note(name):
        return lambda run, *_: heard.append(f"{name} {run.step}")

    class Speed(trainer.SpeedCallBack):
        def on_step(self, run):
            super().on_step(run)
            run.log(doubled=torch.tensor(2.0 * run.step), lr=7)

        def on_log(self, run, record):
            record["tripled"] = 3 * record.pop("step")

        def on_validation(self, run, name, report):
            run.log(own_score=0.5)

        def on_end(self, run):
            on_disk.extend(checkpoint_folders(run.folder))
            run.log(late=1)

    listener = hooks(
        **{f"on_{name}": note(name) for name in ("start", "step", "log", "validation", "checkpoint", "end")}
    )
    options = {"val_data": held_out, "val_every": 2, "log_every": 3, "steps": 3, "tensorboard": True}
    assert run_in(tmp_path, listener, Speed(), **options).status == 0
    assert ", ".join(heard) == (
        "start 0, validation 0, checkpoint 0, step 1, log 1, step 2, validation 2, checkpoint 2, "
        "step 3, log 3, validation 3, checkpoint 3, end 3"
    )
    assert {2, 3} <= set(on_disk) and (tmp_path / "run/examples/val.png").exists()
    lines = metrics(tmp_path / "run")
    assert [(line["step"], line["doubled"], line["tripled"]) for line in lines] == [(1, 2, 3), (3, 6, 9)]
    assert lines[0]["lr"] < 1 and "own_score" not in lines[1] and not [name for name in lines[0] if name[0] == "_"]
    scores = metrics(tmp_path / "run", "validation.jsonl")
    assert [(line["own_score"], "doubled" in line) for line in scores] == [(0.5, False)] * 3
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/tripled")] == [3, 9] and board.Scalars("val/own_score")
    err = capsys.readouterr().err
    assert "doubled 6 | tripled 9" in err and err.count("lr is left out") == 1 and "late came after" in err


def test_a_stop_on_the_last_step_leaves_its_validation_to_the_next_start(tmp_path, held_out):
    interrupt = hooks(on_log=lambda run, record: run.step == 4 and signal.raise_signal(signal.SIGUSR1))
    assert run_in(tmp_path, interrupt, val_data=held_out).status == 75
    assert validated(tmp_path) == [0]
    for _ in range(2):
        assert run_in(tmp_path, val_data=held_out).status == 0
        assert validated(tmp_path) == [0, 4] and (tmp_path / "run/best").resolve().name == "step-000000004"
    assert run_in(tmp_path, interrupt, output=str(tmp_path / "nothing-left-to-do")).status == 0


def test_an_early_end_with_success_is_validated(tmp_path, held_out):
    enough = hooks(on_step=lambda run: run.step == 2 and run.request_stop(0, "good enough"))
    assert run_in(tmp_path, enough, val_data=held_out, val_every=2).message == "good enough"
    assert validated(tmp_path) == [0, 2]


def test_a_validation_set_that_goes_away_costs_no_steps(tmp_path, held_out, monkeypatch):
    def remove(run):
        if run.step == 2:
            (tmp_path / "0.tar").unlink()

    monkeypatch.setattr(fs, "RETRY_PAUSES", ())
    outcome = run_in(tmp_path, hooks(on_step=remove), val_data=held_out, val_every=2)
    assert outcome.status == 75 and "0.tar" in outcome.message and max(checkpoint_folders(tmp_path / "run")) == 2


def test_a_wrong_best_metric_is_refused_and_costs_no_steps(tmp_path, held_out):
    options = {"val_data": held_out, "val_every": 3, "best_metric": "los"}
    with pytest.raises(InputError, match="val has no los"):
        run_in(tmp_path, **options)
    run_in(tmp_path, stop_after(1), checkpoint_every=1)
    outcome = run_in(tmp_path, **options)
    assert outcome.status == 2 and "val has no los" in outcome.message and 3 in checkpoint_folders(tmp_path / "run")


def test_skipped_steps_in_a_row_are_counted_across_a_resume(tmp_path):
    options = {"steps": 6, "max_skipped_steps": 4, "checkpoint_every": 2}
    run_in(tmp_path, overflowing(lambda step: step > 2), stop_after(4), **options)
    interrupt = hooks(on_step=lambda run: run.step == 6 and run.request_stop(75, "a signal"))
    for _ in range(2):  # neither a signal nor another start turns it into a success
        outcome = run_in(tmp_path, overflowing(lambda step: True), interrupt, **options)
        assert outcome.status == 3 and "4 steps in a row" in outcome.message


def test_a_signal_does_not_hide_skipped_steps_on_the_last_step(tmp_path):
    interrupt = hooks(on_step=lambda run: run.step == 3 and run.request_stop(75, "a signal"))
    assert run_in(tmp_path, overflowing(lambda step: True), interrupt, log_every=9, max_skipped_steps=3).status == 3


def test_bursts_of_skipped_steps_stop_a_run_or_mark_its_end(tmp_path, capsys):
    outcome = run_in(tmp_path, overflowing(lambda step: step % 3), steps=20, max_skipped_steps=3)
    assert outcome.status == 3 and "keep coming" in outcome.message
    assert metrics(tmp_path / "run")[-1]["step"] == 14  # ten skipped and four taken
    rare = {"output": str(tmp_path / "rare"), "steps": 16, "max_skipped_steps": 2}
    outcome = run_in(tmp_path, overflowing(lambda step: step % 4 == 0), **rare)
    assert (outcome.status, outcome.message) == (0, "finished at step 16, but 25% of the steps were skipped")
    assert "warning: 4 of 16 steps" in capsys.readouterr().err


def test_a_run_that_ends_at_chance_says_so(tmp_path, capsys):
    blind = hooks(on_start=lambda run: run.state.weights["logit_scale"].data.zero_())
    options = {"steps": 30, "lr": 1e-9, "checkpoint_every": 20, "batch_size": 16, "log_every": 10}
    run_in(tmp_path, blind, stop_after(20), **options)
    outcome = run_in(tmp_path, **options)
    assert outcome.status == 0 and "no better than guessing" in outcome.message
    assert "at chance (2.77) since step 0" in capsys.readouterr().err


def test_loggers_that_cannot_write_say_so_and_training_goes_on(tmp_path, held_out, capsys):
    (tmp_path / "run").mkdir()
    for name in ("examples", "tensorboard", "profile"):
        (tmp_path / "run" / name).touch()
    assert run_in(tmp_path, val_data=held_out, tensorboard=True, profile=True, steps=2).status == 0
    err = capsys.readouterr().err
    assert "picture could not be written" in err and "trace could not be written" in err
    assert err.count("TensorBoard logging has stopped") == 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_failing_at_the_very_end_is_reported(tmp_path, capsys):
    remove = hooks(on_step=lambda run: shutil.rmtree(run.folder / "tensorboard"))
    assert run_in(tmp_path, remove, tensorboard=True, profile=True, steps=1).status == 0
    err = capsys.readouterr().err
    assert err.count("TensorBoard logging has stopped") == 1 and "there is no trace" in err


def test_metrics_that_cannot_be_written_stop_the_run(tmp_path):
    def fill(run):
        (run.folder / "metrics.jsonl").symlink_to("/dev/full")

    outcome = run_in(tmp_path, hooks(on_start=fill))
    assert outcome.status == 3 and "metrics.jsonl: could not be written: No space" in outcome.message
    assert list(checkpoint_folders(tmp_path / "run")) == [1]


def test_speed_leaves_out_validation_and_mfu_is_a_share_of_the_peak(tmp_path, held_out, monkeypatch):
    seconds = []
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    clock = hooks(on_step=lambda run: seconds.append(0.5), on_validation=lambda *_: seconds.append(100))
    run_in(tmp_path, clock, val_data=held_out, val_every=2, log_every=3, peak_tflops=4)
    lines = metrics(tmp_path / "run")
    assert [(line["samples_per_s_total"], line["seconds_left"]) for line in lines] == [(8, 1.5), (8, 0.5), (8, 0)]
    assert lines[1]["mfu"] == lines[1]["tflops"] / 4 > 0


@pytest.mark.parametrize(
    ("name", "peak"),
    {
        "NVIDIA A100-SXM4-80GB": 312,
        "NVIDIA A100 80GB PCIe": 312,
        "NVIDIA A800-SXM4-80GB": 312,
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H100 NVL": 835,
        "NVIDIA H800": 989,
        "NVIDIA H800 PCIe": 756,
        "NVIDIA GH200 480GB": 989,
        "NVIDIA GB200": 2500,
        "Tesla V100-SXM2-32GB": 125,
        "Tesla V100-PCIE-16GB": 112,
        "NVIDIA RTX A1000 Laptop GPU": None,
        "NVIDIA A100-SXM4-40GB MIG 3g.20gb": None,
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb": None,
        "GRID A100-10C": None,
        "NVIDIA L40S-12Q": None,
        "NVIDIA H20": None,
    }.items(),
)
def test_a_card_has_its_own_peak_or_none(name, peak, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    assert peak_tflops(torch.device("cuda"), "bf16") == peak
    assert peak_tflops(torch.device("cuda"), "fp32") is None


def test_the_speed_callback_has_the_rates_and_logs_their_mean(tmp_path, monkeypatch, capsys):
    clock, added = SimpleNamespace(now=0.0), trainer.SpeedCallBack()
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    taking = hooks(on_step=lambda run: setattr(clock, "now", clock.now + [100, 1, 1, 4][run.step - 1]))
    run_in(tmp_path, taking, added)
    assert [line["samples_per_s_total"] for line in metrics(tmp_path / "run")] == [0.04, 4, 4, 1]
    assert (added.samples_per_s_rank, added.samples_per_s_total) == ([1], 1)
    assert capsys.readouterr().err.count("mean speed, without start-up and validation: 2.0 samples/s") == 1


@pytest.mark.parametrize(
    ("backlogs", "waited", "warnings"),
    [([0.002] * 9, 0, 1), ([0.03] * 9, 0, 0), ([0.002, 0.002, 0.03] * 3, 0, 0), ([0.002] * 9, 0.02, 0)],
)
def test_the_host_is_blamed_only_if_a_fed_gpu_keeps_up(tmp_path, monkeypatch, capsys, backlogs, waited, warnings):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def as_on_a_gpu(run):
        clock.now, run.seconds_waited = 0.04 * run.step, waited * run.step
        run.speed._backlog_seconds = backlogs[run.step - 1]

    run_in(tmp_path, hooks(on_step=as_on_a_gpu), steps=9)
    said = "limits this run: it takes 40 ms to queue a step, and the GPU is done 2.0 ms later. Try --cuda-graphs"
    assert capsys.readouterr().err.count(said if warnings else "the host limits") == warnings


def test_a_logger_never_fails_a_run_and_a_reused_folder_gets_new_curves(tmp_path, monkeypatch):
    ids = []

    def init(id, **settings):
        ids.append(id)
        return MagicMock(finish=MagicMock(side_effect=RuntimeError("the service is down")))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    assert run_in(tmp_path, stop_after(2), wandb_project="p", checkpoint_every=1).status == 75
    assert run_in(tmp_path, wandb_project="p").status == 0
    shutil.rmtree(tmp_path / "run")
    run_in(tmp_path, wandb_project="p")
    assert ids[0] == ids[1] != ids[2]
