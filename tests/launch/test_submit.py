import pytest


@pytest.fixture
def submit(daliclip, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("DALICLIP_INDEX_DIR", str(tmp_path / "index"))

    def run(options, arguments, expect=0):
        job = ["--model", "ViT-B-32", "--output", tmp_path / "run", "--train-data", pairs, *arguments.split()]
        result = daliclip("submit", "--dry-run", *options.split(), "--", *job, expect=expect)
        assert not list(tmp_path.iterdir())  # nothing was indexed or written
        return result

    return run


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ("", "--model ViT-B32", "Did you mean ViT-B-32"),
        ("", "--model local-dir:/absent", "No such file"),
        ("", "--model RWKV-CLIP-huge", "no such size"),
        ("", "--pretrained opnai", "has these tags: openai"),
        ("", "--model hf-hub:a/b --pretrained absent.pt", "--pretrained absent.pt: no such file"),
        ("", "--image-size 16", "smaller than this model's patch"),
        ("", "--train-data absent/*.tar", "nothing matches"),
        ("", "--val-data small=absent.jsonl", "absent.jsonl: no such file"),
        ("", "--task probe --classes absent.txt", "--classes absent.txt: no such file"),
        ("", "--resume-from absent", "neither a checkpoint"),
        ("--nodes 3", "--global-batch-size 64", "does not divide among 24 ranks"),
        ("--gpus-per-node 2", "--global-batch-size 64 --batch-size 24", "does not divide the 32"),
        ("--time banana", "", "--time banana: expected"),
        ("--time 1:2:3:4", "", "--time 1:2:3:4: expected"),
    ],
)
def test_a_job_that_cannot_start_is_refused(submit, options, arguments, message):
    assert message in submit(options, arguments, expect=2).err


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("--time 90", "--pretrained openai"),
        ("--time 2-12", "--model ViT-B-16-SigLIP --pretrained webli --batch-size auto"),
        ("--time 1-00:30:00", "--model transformers:google/siglip-base-patch16-224"),
        ("--time UNLIMITED --sbatch ntasks=3", "--global-batch-size 9"),
    ],
)
def test_a_sound_job_passes_without_a_download(submit, options, arguments, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("it went to the network"))
    assert f"#SBATCH --time={options.split()[1]}" in submit(options, arguments).out


def test_a_job_may_wait_for_another_to_make_its_model(submit):
    assert "warning: --model runs/first" in submit("--sbatch dependency=afterok:7", "--model runs/first").err


def test_set_up_lines_run_before_the_job(daliclip, pairs, tmp_path):
    job = ["--model", "ViT-B-32", "--output", tmp_path / "run", "--train-data", pairs]
    script = daliclip("submit", "--dry-run", "--setup", "module load cuda", "export A=$B", "--", *job).out
    assert script.rindex("#SBATCH") < script.index("\nmodule load cuda\nexport A=$B\n") < script.index("srun")


def test_a_job_that_asks_for_gpus_insists_on_them(submit):
    assert "--device cuda" in submit("", "").out
    assert "--device cuda" not in submit("--gpus-per-node 0", "").out + submit("", "--device cpu").out
