import json
import os
import subprocess
import sys
import time

import fsspec
import pytest

from dali_pipe import Dataset, Selection, select
from tests.samples import write_shard

HOLDER = """
import sys
from dali_pipe import Dataset, Selection, select
from dali_pipe.index.reader import Reader
tokenize = lambda texts: [[1, 2, 0]] * len(texts)
view = select(Dataset(sys.argv[1], tokenize, index_dir=sys.argv[2]), Selection(max_samples=2), tokenize)
Dataset(sys.argv[1], tokenize, index_dir=sys.argv[3])
print(flush=True)
while sys.stdin.readline():
    print(len(Reader(view.view(view.selection)).read_range(0, 2)), flush=True)
"""


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_prune_removes_what_no_live_job_uses(tmp_path, tokenizer, daliclip, request, where):
    cache = f"{request.getfixturevalue('bucket')}/cache" if where == "bucket" else str(tmp_path / "cache")
    live, old = (write_shard(tmp_path / name, [b"x"] * 4) for name in ("live.tar", "old.tar"))
    select(Dataset(old, tokenizer, index_dir=cache), Selection(max_samples=1), tokenizer)

    def stored():
        return sorted(
            name.rpartition(".")[2] for name in fsspec.core.url_to_fs(cache)[0].glob(f"{cache}/**/*.[in][np][dy]*")
        )

    command = [sys.executable, "-c", HOLDER, live, cache, tmp_path / "link"]
    (tmp_path / "cache").mkdir(exist_ok=True)
    (tmp_path / "link").symlink_to(tmp_path / "cache")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as holder:
        holder.stdout.readline()
        rows = daliclip("cache", "--index-dir", cache).out.splitlines()
        assert rows[1].startswith(str(live)) and "in use on" in rows[1] and "selections" in rows[1]
        assert rows[2].startswith(str(old)) and "seconds ago" in rows[2] and len(stored()) == 4
        daliclip("cache", "--index-dir", cache, "--prune")
        print(file=holder.stdin)
        assert stored() == ["index", "npy"] and holder.stdout.readline() == "2\n"
        assert str(old) not in daliclip("cache", "--index-dir", cache).out
        holder.kill()
    daliclip("cache", "--index-dir", cache, "--prune")
    assert not stored() and len(Dataset(old, tokenizer, index_dir=cache)) == 4


def test_another_machines_job_lives_while_it_renews_its_record(tmp_path, tokenizer, daliclip):
    Dataset(write_shard(tmp_path / "0.tar", [b"x"]), tokenizer, index_dir=(cache := tmp_path / "cache"))
    (record,) = cache.glob("jobs/*")
    for age, indexes in ((600, 1), (1000, 0)):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"machine": "other", "time": time.time() - age}))
        daliclip("cache", "--index-dir", cache, "--prune")
        assert len([*cache.glob("*/*.index")]) == indexes


def test_prune_keeps_all_that_cannot_be_made_again(tmp_path, daliclip):
    name = "ab" + "0" * 22
    kept = [
        f"runs/{name}/run/checkpoints/model.safetensors",
        f"embeddings/{name}/0.npz",
        f"key-lists/{name}",
        "notes.txt",
    ]
    kept += ["ab/photo.jpg", f"ab/{name}.jpg", "arrays/mine.npy", "selections/mine.npy", "jobs/train.sh"]
    earlier = [f"ab/{name}.index", f"ab/{name}.metadata-2", f"arrays/media-{name}-0/0-0000.rows", f"{name}.catalogue"]
    for path in (tmp_path / name for name in kept + earlier):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(1000))
    assert "removed 0.0 kB" in daliclip("cache", "--index-dir", tmp_path, "--prune").out  # its job may still run
    for name in kept + earlier:
        os.utime(tmp_path / name, (1e9, 1e9))
    assert "removed 4.0 kB" in daliclip("cache", "--index-dir", tmp_path, "--prune").out
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()} - {"prune.lock"} == {
        *kept
    }
    assert "no such folder" in daliclip("cache", "--index-dir", tmp_path / "typo", expect=2).err
