import json
import os
import re

import kubernetes_validate
import pytest
import yaml

from launch.parsing.arguments import parse
from launch.supervision.environment import node_task
from trainer.settings.config import TrainConfig

PLACEMENT = "--service-account trainer --toleration spot=true:NoSchedule --ephemeral-storage 200Gi"


@pytest.fixture
def manifests(daliclip):
    def run(options="", *arguments, expect=0):
        job = ["--model", "ViT-B-32", "--train-data", "s3://data/*.tar", "--output", "s3://runs/b32", *arguments]
        submit = ["submit", "--scheduler", "kubernetes", "--image", "daliclip:1", "--dry-run", *options.split()]
        result = daliclip(*submit, "--", *job, expect=expect)
        return result.err if expect else list(yaml.safe_load_all(result.out))

    return run


def container(job):
    return job["spec"]["template"]["spec"]["containers"][0]


def expanded(job):
    """The kubelet's rule: $$ is a dollar, and $(NAME) a variable."""
    return [re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" * (found[0] == "$$"), word) for word in container(job)["args"]]


@pytest.mark.parametrize(
    "options", [f"--nodes 4 --secret s3-keys --volume data:/data --namespace ml {PLACEMENT}", "--gpus-per-node 0"]
)
def test_the_manifests_pass_the_schema_strictly(manifests, options):
    service, job = manifests(options, "--metrics-port", 9100)
    for manifest in (service, job):
        kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)
    assert service["spec"]["selector"] == job["spec"]["template"]["metadata"]["labels"]


def test_pods_find_each_other_and_failures_are_told_apart(manifests):
    service, job = manifests("--nodes 4 --signal-seconds 300")
    pod = job["spec"]["template"]["spec"]
    config = parse("train", TrainConfig, expanded(job))
    task = node_task(config, {"JOB_COMPLETION_INDEX": "3"})
    assert (task.number, task.total, config.nproc) == (3, job["spec"]["completions"], 8)
    assert task.address == f"{job['metadata']['name']}-0.{pod['subdomain']}"
    assert (service["metadata"]["name"], service["spec"]["clusterIP"]) == (pod["subdomain"], "None")
    assert container(job)["resources"]["limits"] == {"nvidia.com/gpu": 8} and config.device == "cuda"
    assert pod["terminationGracePeriodSeconds"] == 300
    rules = job["spec"]["podFailurePolicy"]["rules"]
    by_status = {own["onExitCodes"]["values"][0]: own["action"] for own in rules if "onExitCodes" in own}
    assert by_status == {75: "Ignore", 2: "FailJob"} and rules[0]["onPodConditions"][0]["type"] == "DisruptionTarget"


@pytest.mark.parametrize("text", ["$(HOME) {} $$", "a: b\n- {} # c", "`id` '{}' \"; é", "y{}"])
def test_names_and_arguments_stay_text(manifests, text):
    output = f"s3://runs/{text.splitlines()[0].replace('#', '')}"
    _, job = manifests("", "--caption-template", text, "--output", output)
    config = parse("train", TrainConfig, expanded(job))
    assert (config.caption_template, config.output) == (text, output)
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,51}", job["metadata"]["name"])


def test_a_settings_file_travels_as_flags(daliclip, tmp_path):
    (tmp_path / "run.yaml").write_text("model: ViT-B-32\nlr: 0.003\naugment: false\ntrain_data: [s3://a/b, s3://a/c]\n")
    job = [tmp_path / "run.yaml", "--output", "s3://runs/a", "--lr", "0.004"]
    printed = daliclip("submit", "--scheduler", "kubernetes", "--image", "i", "--dry-run", "--", *job).out
    config = parse("train", TrainConfig, expanded(list(yaml.safe_load_all(printed))[1]))
    assert (config.lr, config.augment, config.train_data) == (0.004, False, ("s3://a/b", "s3://a/c"))


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ("", "--output runs/a", "would vanish with its pod"),
        ("", "--train-data s3://key:hunter2@data/a.tar", "credentials"),
        ("--nodes 3", "--global-batch-size 64", "does not divide among 24 ranks"),
        ("--secret Keys", "", "--secret: expected"),
        ("--volume data", "", "CLAIM:/PATH"),
    ],
)
def test_a_job_that_cannot_work_is_refused(manifests, options, arguments, message):
    error = manifests(options, *arguments.split(), expect=2)
    assert message in error and "hunter2" not in error


def test_pods_get_their_account_tolerations_disk_and_an_open_metrics_port(manifests):
    _, job = manifests(PLACEMENT, "--metrics-port", 9100)
    pod, config = job["spec"]["template"]["spec"], parse("train", TrainConfig, expanded(job))
    assert pod["serviceAccountName"] == "trainer"
    assert pod["tolerations"][1] == {"key": "spot", "operator": "Equal", "value": "true", "effect": "NoSchedule"}
    assert container(job)["resources"]["requests"]["ephemeral-storage"] == "200Gi"
    assert config.metrics_address == ("0.0.0.0", 9100) and config.max_restarts > 0


def test_runs_of_one_name_get_jobs_of_their_own(manifests):
    names = {manifests("", "--output", f"s3://runs/{sweep}/b32")[1]["metadata"]["name"] for sweep in ("lr1", "lr2")}
    assert len(names) == 2 and all(name.startswith("b32-") for name in names)


@pytest.mark.parametrize(
    ("condition", "calls"), [(None, "get apply"), ("Complete", "get delete apply"), ("Suspended", "get")]
)
def test_an_ended_job_is_replaced_and_a_live_one_is_not(daliclip, tmp_path, monkeypatch, condition, calls):
    stored = json.dumps({"status": {"conditions": [{"type": condition, "status": "True"}]}}) if condition else ""
    (tmp_path / "kubectl").write_text(f"#!/bin/sh\necho $1 >> {tmp_path}/calls\n[ $1 != get ] || echo '{stored}'\n")
    (tmp_path / "kubectl").chmod(0o755), monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    job = "--scheduler kubernetes --image i -- --model ViT-B-32 --train-data s3://a/b --output s3://runs/a"
    daliclip("submit", *job.split(), expect=2 * (calls == "get"))
    assert (tmp_path / "calls").read_text().split() == calls.split()
