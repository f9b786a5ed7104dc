"""Runs in a bucket, against a real S3 server."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import trainer
from benchmarks.harness.s3_server import SECRET
from dali_pipe import InputError
from dali_pipe.storage import fs
from launch.requeue import reason_not_to_requeue
from tests.drills.jobs import Job
from tests.samples import encode, metrics, picture, same_weights, write_shard
from trainer.store import lease, mirror
from trainer.store.bucket import whole_steps
from trainer.store.checkpoint import find_checkpoint
from trainer.store.run_folder import RunFolder

pytestmark = pytest.mark.drill


@pytest.fixture
def s3(bucket):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def new_disk(tmp_path, monkeypatch):
    def replace():
        shutil.rmtree(tmp_path / "disk", ignore_errors=True)

    monkeypatch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "disk"))
    return replace


@pytest.fixture
def url(bucket, new_disk):
    return f"{bucket}/runs/a"


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 1.5)
    monkeypatch.setattr(lease, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0.05)


def files(s3, url):
    return {f"s3://{name}".removeprefix(f"{url}/"): own["ETag"] for name, own in s3.find(url, detail=True).items()}


def stored_steps(s3, url):
    return whole_steps(list(files(s3, url)))


def copied(s3, url, folder):
    s3.get(f"{url}/", f"{folder}/", recursive=True)
    return folder


class At(trainer.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run):
        if run.step == self.step:
            self.action(run)


@pytest.fixture
def from_python(tiny_model, pairs, url):
    def run(*callbacks, **settings):
        usual = {"steps": 6, "batch_size": 8, "log_every": 1, "tensorboard": False, "device": "cpu"}
        config = trainer.TrainConfig(model=tiny_model, train_data=[str(pairs)], output=url, **usual | settings)
        return trainer.train(config, callbacks)

    return run


def test_a_new_disk_carries_on_from_the_bucket(train, from_python, s3, url, new_disk, tmp_path):
    train(run="calm")
    assert from_python(At(3, lambda run: run.request_stop(75, "asked"))).status == 75
    assert stored_steps(s3, url) == [3]
    new_disk()
    assert "resuming from" in train("--output", url, "--tensorboard", "--checkpoint-every", 1, "--keep-last", 1).err
    copy = copied(s3, url, tmp_path / "copy")
    assert same_weights(copy, tmp_path / "calm") and stored_steps(s3, url) == [6]
    assert [line["step"] for line in metrics(copy)] == [1, 2, 3, 4, 5, 6]
    assert any(copy.glob("tensorboard/events.*")) and json.loads((copy / "status.json").read_text())["step"] == 6
    assert not [file for file in copy.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize("fault", ["no state", "damaged"])
def test_a_copied_run_resumes_from_its_last_whole_checkpoint(train, s3, url, tmp_path, fault):
    train("--keep-every", 2)
    for file in filter(lambda file: file.is_file(), (tmp_path / "run").rglob("*")):
        s3.put_file(str(file), f"{url}/{file.relative_to(tmp_path / 'run')}")
    last = f"{url}/checkpoints/step-000000006"
    s3.rm_file(f"{last}/state.json") if fault == "no state" else s3.pipe_file(f"{last}/model.safetensors", b"junk")
    assert "step-000000004" in train("--output", url, "--keep-every", 2).err
    copy = copied(s3, url, tmp_path / "copy")
    assert same_weights(copy, tmp_path / "run") and stored_steps(s3, url) == [2, 4, 6] and len(metrics(copy)) == 6


def test_a_slow_bucket_skips_checkpoints_but_keeps_milestones(train, proxy, s3, url):
    proxy.fails = lambda request: "model.safetensors" in request and request.startswith("PUT") and time.sleep(1)
    train("--output", url, "--checkpoint-every", 1, "--keep-every", 7, "--keep-last", 1, steps=16)
    writes = [request for request in proxy.requests if "/checkpoints/" in request and request[:3] in ("PUT", "DEL")]
    assert stored_steps(s3, url) == [7, 14, 16]
    whole = []
    for number, request in enumerate(writes):
        folder, _, name = request.partition(" ")[2].rpartition("/")
        if request.startswith("PUT") and name == "state.json":
            assert {f"PUT {folder}/{own}.safetensors" for own in ("model", "optimizer")} <= set(writes[:number])
            whole.append(folder)
        elif request.startswith("DELETE"):
            assert folder < whole[-1]
    assert len(whole) < 12


def test_an_outage_is_retried(from_python, proxy, s3, url, short_lease):
    def outage(run):
        until = time.monotonic() + 1
        proxy.fails = lambda request: time.monotonic() < until

    assert from_python(At(5, outage)).status == 0 and stored_steps(s3, url) == [6]


def test_a_stop_that_cannot_be_uploaded_does_not_exit_75(from_python, proxy, s3, url, short_lease):
    def outage(run):
        while stored_steps(s3, url) != [2]:
            time.sleep(0.05)
        proxy.fails = lambda request: request.startswith("PUT")
        run.request_stop(75, "asked")

    outcome = from_python(At(4, outage), keep_every=2, hang_timeout=9)
    assert outcome.status == 3 and "could not be written" in outcome.message and "Step 2" in outcome.message
    proxy.fails = lambda request: False
    assert stored_steps(s3, url) == [2]


def test_missing_rights_or_bucket_show_before_the_first_step(train, s3, url, monkeypatch):
    absent = train("--output", "s3://no-such-bucket/a", expect=2).err
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    type(s3).clear_instance_cache()
    refused = train("--output", url, expect=2).err
    assert "s3://no-such-bucket" in absent and url in refused
    assert "step 1" not in absent + refused and SECRET not in absent + refused
    assert not fsspec.filesystem("s3").exists("no-such-bucket")


def test_of_two_jobs_at_once_one_gets_the_lease(url, short_lease):
    together = threading.Barrier(4)

    def take(_):
        together.wait()
        try:
            return lease.Lease(url)
        except InputError as error:
            assert "another job is using this run" in str(error)

    with ThreadPoolExecutor(4) as pool:
        (holder,) = filter(None, pool.map(take, range(4)))
    with pytest.raises(InputError, match="another job"):
        lease.Lease(url)
    holder.release()
    lease.Lease(url).release()


def test_a_holder_that_lost_its_lease_writes_nothing_more(from_python, s3, url, short_lease):
    found = {}

    def freeze_and_take_over(run):
        with run.mirror._lease._renewing:  # as if the process stood still
            found["successor"] = lease.Lease(url)
            found["files"] = files(s3, url)

    outcome = from_python(At(3, freeze_and_take_over))
    found["successor"].release()
    assert outcome.status == 3 and "another job has taken over" in outcome.message

    def but_the_lease(own):
        return {name: tag for name, tag in own.items() if not name.startswith("lease/")}

    assert but_the_lease(files(s3, url)) == but_the_lease(found["files"]) and not stored_steps(s3, url)


def test_every_command_takes_urls(daliclip, train, tiny_model, pairs, s3, bucket, url, tmp_path):
    train("--output", url, "--val-data", pairs, "--val-every", 3)
    copy, data = copied(s3, url, tmp_path / "copy"), ("--data", pairs)
    status = daliclip("status", f"{bucket}/runs", "--json").json()[0]
    assert (status["state"], status["checkpoint"]) == ("finished", f"{url}/checkpoints/step-000000006")
    scores = [daliclip("eval", "--model", own, *data, "--json").json() for own in (f"{url}/best", copy / "best")]
    assert scores[0] == scores[1] and scores[0]["loss"] == pytest.approx(status["best_score"], abs=1e-5)
    daliclip("embed", "--model", url, *data, "--output", f"{bucket}/e.npz")
    assert len(np.load(s3.open(f"{bucket}/e.npz"))["key"]) == 50
    assert len(daliclip("search", f"{bucket}/e.npz", "red", "--model", url, "--json").json()) == 10
    daliclip("export", url, "--format", "open_clip", "--output", f"{bucket}/exported")
    weights = f"{bucket}/exported/open_clip_model.safetensors"
    again = daliclip("eval", "--model", tiny_model, "--pretrained", weights, *data, "--json").json()
    assert again == daliclip("eval", "--model", url, *data, "--json").json()
    daliclip("curate", pairs, "--model", url, "--keep-share", 0.5, "--output", f"{bucket}/keep.parquet")
    daliclip("pack", pairs, "--keys", f"{bucket}/keep.parquet", "--output", f"{bucket}/packed", "--workers", 1)
    assert "25 samples" in train("--teacher", url, data=f"{bucket}/packed", run="student", steps=2).err
    train("--resume-from", url, "--new-schedule", steps=8, run="longer")
    assert [line["step"] for line in metrics(tmp_path / "longer")][-2:] == [7, 8]
    daliclip("train", url, "--steps", 7)
    assert stored_steps(s3, url)[-1] == 7


def test_a_new_disk_neither_scans_nor_computes_again(train, pairs, proxy, s3, bucket, new_disk, daliclip, tmp_path):
    daliclip("pack", pairs, "--output", f"{bucket}/shards", "--workers", 1)
    train(run="teacher", steps=2)
    arguments = "--index-dir", f"{bucket}/cache", "--teacher", tmp_path / "teacher"
    first = train(*arguments, data=f"{bucket}/shards", run="first").err
    new_disk()
    proxy.requests.clear()
    second = train(*arguments, data=f"{bucket}/shards", run="second").err
    assert "computing" in first and "computing" not in second
    assert any(request.startswith("GET") and request.endswith(".index") for request in proxy.requests)
    written = {request.split("/")[3] for request in proxy.requests if request.startswith("PUT")}
    assert written == {"jobs", "uses"}  # only its claims on what it found
    assert same_weights(tmp_path / "first", tmp_path / "second")


def cut_off(s3, url, proxy):
    def action(run):
        while stored_steps(s3, url) != [2]:
            time.sleep(0.05)
        proxy.fails = lambda request: True
        run.request_stop(75, "asked")

    return At(4, action)


@pytest.mark.parametrize("meanwhile", ["nothing", "another job"])
def test_what_an_outage_kept_from_the_bucket_is_not_lost(
    from_python, train, proxy, s3, url, short_lease, tmp_path, monkeypatch, meanwhile
):
    assert from_python(cut_off(s3, url, proxy), keep_every=2, hang_timeout=6).status == 3
    proxy.fails = lambda request: False
    if meanwhile == "another job":
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "other disk"))
            from_python(At(3, lambda run: run.request_stop(75, "asked")), keep_every=2)
    said = train("--output", url, "--keep-every", 2).err
    aside = list(tmp_path.glob("disk/runs/*/a-set-aside-*"))
    if meanwhile == "nothing":
        assert "step 4/" not in said and "step 5/" in said and not aside
    else:
        assert "step 4/" in said and str(aside[0]) in said and find_checkpoint(aside[0], for_training=True).step == 4
    assert {2, 4, 6} <= set(stored_steps(s3, url))
    assert [line["step"] for line in metrics(copied(s3, url, tmp_path / "copy"))] == [1, 2, 3, 4, 5, 6]


def test_a_checkpoint_that_was_deleted_in_the_bucket_does_not_come_back(train, s3, url):
    train("--output", url, "--keep-every", 2)
    s3.rm(f"{url}/checkpoints/step-000000006", recursive=True)
    assert "step 5/" in train("--output", url, "--keep-every", 2).err


def test_renewed_credentials_are_read(from_python, proxy, s3, url, short_lease, tmp_path, monkeypatch):
    def renew(token):
        (tmp_path / "login").write_text(f"[default]\naws_access_key_id={token}\naws_secret_access_key={SECRET}\n")

    def expire(run):
        proxy.refuses = lambda request, headers: (400, "ExpiredToken") if "=test/" in headers["Authorization"] else None
        renew("renewed")

    renew("test")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "login"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert from_python(At(3, expire), hang_timeout=15).status == 0 and whole_steps(fs.walk(url)) == [6]


def test_a_server_that_never_answers_is_an_outage(from_python, proxy, url, short_lease):
    over = threading.Event()

    def fall_silent(run):
        proxy.before = over.wait

    outcome = from_python(At(3, fall_silent), steps=10**6, checkpoint_every=1, hang_timeout=6)
    over.set()
    assert outcome.status == 3 and "for 2 s: it does not answer" in outcome.message


def test_a_slow_upload_is_no_hang(bucket, proxy, s3, url, tmp_path):
    proxy.bytes_a_second = 500_000  # the optimizer's state then takes 13 s
    Job(tmp_path, 2).finish("run", "--output", url, "--hang-timeout", "9", "--nproc", "2")
    assert stored_steps(s3, url) == [2]


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (400, "InvalidArgument")])
def test_a_store_without_conditional_writes_holds_one_job(proxy, url, short_lease, refusal):
    proxy.refuses = lambda request, headers: refusal if headers["If-None-Match"] else None
    first = lease.Lease(url)
    with pytest.raises(InputError, match="another job"):
        lease.Lease(url)
    first.check()
    fsspec.filesystem("s3").pipe_file(f"{url}/lease/000000001.json", b'{"attempt": "a write that came late"}')
    time.sleep(lease.SECONDS)
    with pytest.raises(lease.LeaseLost):
        first.check()


def test_an_undisturbed_lease_writes_nothing(proxy, url, short_lease):
    holder = lease.Lease(url)
    proxy.requests.clear()
    while len(proxy.requests) < 5:
        time.sleep(0.05)
    holder.check()
    assert {request.split()[0] for request in proxy.requests} == {"GET"}
    holder.release()


def test_a_killed_uploads_parts_are_removed_and_no_others(train, s3, bucket, url):
    name, keys = bucket.removeprefix("s3://"), ["runs/a/checkpoints/step-000000003/model.safetensors", "runs/ab/own"]
    for key in keys:
        s3.call_s3("create_multipart_upload", Bucket=name, Key=key)
    train("--output", url)
    assert [upload["Key"] for upload in s3.list_multipart_uploads(name)] == keys[1:]


def test_requeueing_asks_the_bucket(from_python, url, new_disk):
    for step in range(1, 4):
        from_python(At(step, lambda run: run.request_stop(75, "asked")))
        shutil.rmtree(RunFolder(url).checkpoint_root)
        assert not reason_not_to_requeue(url, "7", 0)
    assert reason_not_to_requeue(url, "7", 0)


def test_adapters_in_a_bucket_keep_their_base_and_step_0_can_be_best(train, daliclip, pairs, url, new_disk, tmp_path):
    train(run="base", steps=2)
    held_out = write_shard(tmp_path / "v.tar", [encode(picture(number)) for number in range(100, 108)])
    train("--output", url, "--lora-rank", 2, "--lr", 1e-30, "--val-data", held_out, model=tmp_path / "base")
    scores = daliclip("eval", "--model", tmp_path / "base", "--data", held_out, "--json").json()
    shutil.rmtree(tmp_path / "base"), new_disk()
    daliclip("train", url, "--steps", 7)
    assert daliclip("status", url, "--json").json()["best_step"] == 0
    assert daliclip("eval", "--model", f"{url}/best", "--data", held_out, "--json").json() == pytest.approx(scores)
