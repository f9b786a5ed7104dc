"""Two nodes as real processes on this machine. tests/drills/pods.py gives them networks and disks of their own."""

import contextlib
import signal
import socket
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import trainer
from benchmarks.harness.ranks import free_port
from launch.supervision.environment import node_task
from tests.drills.jobs import Job, kill_tree
from tests.samples import metrics
from trainer.settings.config import TrainConfig

pytestmark = pytest.mark.drill


@pytest.fixture
def start(tmp_path):
    master = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:

        def node(job, number, *options):
            place = "--nodes", "2", "--node-rank", str(number), "--master", master
            return stack.enter_context(job.started("run", *place, "--index-dir", str(tmp_path / f"{number}"), *options))

        yield node


def test_a_lost_node_is_named_and_a_signal_to_any_stops_all(start, tmp_path):
    job = Job(tmp_path, 100_000, ("--checkpoint-every", "4", "--max-restarts", "1"))
    second, first = start(job, 1), start(job, 0)
    job.wait_for_step("run", 10, first)
    kill_tree(second)
    second = start(job, 1)
    job.wait_for_step("run", len(job.metrics("run")) + 20, first)
    second.send_signal(signal.SIGTERM)
    assert [first.wait(60), second.wait(60)] == [75, 75]
    steps = job.metrics("run", "step")
    assert steps == list(range(1, len(steps) + 1)) and (tmp_path / f"run/checkpoints/step-{len(steps):09d}").is_dir()
    assert f"node 1 on {socket.gethostname()} was lost" in job.log("run")


def test_nodes_that_differ_are_refused_by_name(start, tmp_path):
    job = Job(tmp_path, 4)
    nodes = start(job, 0), start(job, 1, "--lr", "0.1")
    assert [node.wait(60) for node in nodes] == [2, 2]
    assert job.log("run").count("differs from node 0: it has --lr 0.1") == 2 and not (tmp_path / "run").exists()


def test_kubeflows_variables_stand_for_the_flags():
    variables = {"PET_NNODES": "3", "PET_NODE_RANK": "2", "PET_MASTER_ADDR": "job-0", "PET_MASTER_PORT": "23456"}
    task = node_task(TrainConfig(model="m", train_data=["d"], output="o"), variables)
    assert (task.number, task.total, task.address, task.port) == (2, 3, "job-0", 23456)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nodes 2", "need --node-rank I and --master"),
        ("--nodes 2 --node-rank 2 --master a:1", "counts from 0 to 1"),
        ("--nodes 2 --node-rank 1 --master a", "not a"),
    ],
)
def test_an_incomplete_place_is_refused(train, arguments, message):
    assert message in train(*arguments.split(), expect=2).err


def test_prometheus_has_the_latest_record(tiny_model, pairs, tmp_path):
    port, seen = free_port(), {}

    class Scraper(trainer.Callback):
        def on_step(self, run):
            if run.step == 5:
                page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
                seen.update({own.name: own.samples[0].value for own in text_string_to_metric_families(page)})

    settings = {"steps": 5, "batch_size": 8, "log_every": 1, "checkpoint_every": 1, "device": "cpu"}
    config = TrainConfig(model=tiny_model, train_data=[str(pairs)], output=tmp_path, metrics_port=port, **settings)
    trainer.train(config, [Scraper()])
    line = metrics(tmp_path)[3]
    assert (seen["daliclip_step"], seen["daliclip_loss"], seen["daliclip_bad_samples"]) == (4, line["loss"], 0)
    assert seen["daliclip_samples_per_second"] == line["samples_per_s_total"]
    assert seen["daliclip_rank_samples_per_second"] == line["samples_per_s_rank"][0]
    assert seen["daliclip_data_wait_ratio"] == line["data_wait"] and 0 < seen["daliclip_checkpoint_age_seconds"] < 60
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.1", port))


def test_in_an_indexed_job_the_survivor_of_an_eviction_waits_in_place(start, tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "0")
    job = Job(tmp_path, 100_000, ("--max-restarts", "1"))
    nodes = [start(job, 0), start(job, 1)]
    for evicted in (1, 0):
        job.wait_for_step("run", len(job.metrics("run")) + 5, nodes[1 - evicted])
        nodes[evicted].send_signal(signal.SIGTERM)
        assert nodes[evicted].wait(60) == 75
        nodes[evicted] = start(job, evicted)
    job.wait_for_step("run", len(job.metrics("run")) + 5, nodes[1])
    for node in nodes:
        node.send_signal(signal.SIGTERM)
    assert [node.wait(60) for node in nodes] == [75, 75]
    assert (steps := job.metrics("run", "step")) == list(range(1, len(steps) + 1))
