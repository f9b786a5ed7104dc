"""daliclip submit --scheduler kubernetes: an Indexed Job, and the headless Service through which its pods meet."""

import dataclasses
import json
import re
import shutil
import subprocess
from pathlib import PurePosixPath
from typing import Any

import yaml

from dali_pipe.base.errors import InputError
from dali_pipe.base.hashing import digest
from dali_pipe.storage.fs import is_remote
from launch.parsing.arguments import as_flags, read_yaml
from launch.parsing.recipe_files import find_yaml, is_settings_file
from launch.parsing.settings import SubmitSettings
from trainer.runtime.outcome import RUN_AGAIN, WRONG_INPUT
from trainer.settings.config import TrainConfig
from trainer.settings.plan import batch_sizes
from trainer.settings.setting import flag

PORT = 29500
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_LONGEST_NAME = 52  # a pod's host name adds its index, within 63
_RESTARTS = 3  # inside the pods, which spares the Job's back-off
_CRASHES = 4  # of the whole job, each of which fails every pod


def _object_name(settings: SubmitSettings, output: str) -> str:
    """Two runs whose folders have one name, in a sweep or on two volumes, must not share it."""
    wanted = settings.job_name or PurePosixPath(output).name
    name = re.sub(r"[^a-z0-9]+", "-", wanted.lower()).strip("-")
    if name == settings.job_name and name[:1].isalpha() and len(name) <= _LONGEST_NAME:
        return name
    claims = [claim for claim, path in _claims(settings) if PurePosixPath(output).is_relative_to(path)]
    name = name if name[:1].isalpha() else f"run-{name}"
    return f"{name[: _LONGEST_NAME - 7].rstrip('-')}-{digest(settings.job_name or [output.rstrip('/'), claims])[:6]}"


def _toleration(text: str) -> dict[str, str]:
    found = re.fullmatch(r"([\w./-]+)(?:=([\w.-]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text)
    if not found:
        raise InputError(f"--toleration {text}: expected KEY[=VALUE][:EFFECT], as in spot=true:NoSchedule")
    match = {"operator": "Exists"} if found[2] is None else {"operator": "Equal", "value": found[2]}
    return {"key": found[1]} | match | ({"effect": found[3]} if found[3] else {})


def _resources(settings: SubmitSettings, ranks: int) -> dict[str, Any]:
    gpus = {"nvidia.com/gpu": settings.gpus_per_node} if settings.gpus_per_node else {}
    cores = ranks * (settings.cpus_per_task or (8 if gpus else 1))
    requests = {"cpu": cores, "memory": f"{(16 if gpus else 2) * ranks}Gi"} | gpus
    if disk := settings.ephemeral_storage:
        if not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", disk):
            raise InputError(f"--ephemeral-storage {disk}: expected a size with its unit, as in 200Gi")
        requests["ephemeral-storage"] = disk
    return {"requests": requests, "limits": gpus}


def _checked(name: str, what: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{what}: expected the name of a Kubernetes object, in lower-case letters, digits, - and .")
    return name


def _claims(settings: SubmitSettings) -> list[tuple[str, str]]:
    pairs = [volume.partition(":")[::2] for volume in settings.volume]
    if not all(path.startswith("/") for _, path in pairs):
        raise InputError("--volume: expected CLAIM:/PATH, a persistent volume claim and where to mount it")
    return [(_checked(claim, "--volume"), path) for claim, path in pairs]


def _without_file(arguments: list[str], config: TrainConfig) -> list[str]:
    """A pod cannot read a YAML file on this machine, so its settings become flags."""
    if not is_settings_file(arguments[0]):
        return arguments
    in_file = read_yaml(find_yaml(arguments[0]), {field.name: field.type for field in dataclasses.fields(config)})
    given = {word.partition("=")[0].replace("--no-", "--") for word in arguments}
    return [*as_flags({name: getattr(config, name) for name in in_file if flag(name) not in given}), *arguments[1:]]


def manifests(settings: SubmitSettings, arguments: list[str], config: TrainConfig) -> list[dict[str, Any]]:
    name, claims = _object_name(settings, config.output), _claims(settings)
    if not (is_remote(config.output) or any(PurePosixPath(config.output).is_relative_to(path) for _, path in claims)):
        raise InputError(f"--output {config.output}: would vanish with its pod. Give a URL, or a path in a --volume.")
    ranks = settings.tasks_per_node or settings.gpus_per_node or 1
    batch_sizes(config, settings.nodes * ranks, None)
    arguments = [*_without_file(arguments, config), "--nproc", str(ranks)]
    if settings.nodes > 1:
        arguments += ["--nodes", str(settings.nodes), "--master", f"{name}-0.{name}:{PORT}"]
    # With restarts, the pods that survive an eviction wait in place.
    if not any(word.startswith("--max-restarts") for word in arguments):
        arguments += ["--max-restarts", str(_RESTARTS)]
    host, metrics_port = config.metrics_address
    if metrics_port and not host:  # it is scraped from outside the pod
        arguments += ["--metrics-port", f"0.0.0.0:{metrics_port}"]
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    ports = {"rendezvous": PORT} | ({"metrics": metrics_port} if metrics_port else {})
    volumes = [
        {"name": f"volume-{at}", "persistentVolumeClaim": {"claimName": claim}} for at, (claim, _) in enumerate(claims)
    ]
    mounts = [{"name": f"volume-{at}", "mountPath": path} for at, (_, path) in enumerate(claims)]
    container = {
        "name": "train",
        "image": settings.image,
        "command": ["daliclip", "train"],
        "args": [word.replace("$", "$$") for word in arguments],  # Kubernetes would expand $(NAME)
        "env": [{"name": "JOB_COMPLETION_INDEX", "valueFrom": index}],
        "envFrom": [{"secretRef": {"name": _checked(secret, "--secret")}} for secret in settings.secret],
        "ports": [{"name": purpose, "containerPort": port} for purpose, port in ports.items()],
        "resources": _resources(settings, ranks),
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}, *mounts],
    }
    labels = {"app.kubernetes.io/name": "daliclip", "app.kubernetes.io/instance": name}
    pod = {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": settings.signal_seconds,
        "containers": [container],
        "volumes": [
            {"name": "shared-memory", "emptyDir": {"medium": "Memory", "sizeLimit": f"{max(8, 2 * ranks)}Gi"}},
            *volumes,
        ],
    }
    taints = [*["nvidia.com/gpu"] * bool(settings.gpus_per_node), *settings.toleration]
    pod |= {"tolerations": list(map(_toleration, taints))} if taints else {}
    if settings.service_account:
        pod["serviceAccountName"] = _checked(settings.service_account, "--service-account")
    job = {
        "completionMode": "Indexed",
        "completions": settings.nodes,
        "parallelism": settings.nodes,
        "backoffLimit": _CRASHES * settings.nodes,
        "podReplacementPolicy": "Failed",  # a successor must not start while its pod is still saving
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [RUN_AGAIN]}},
                {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [WRONG_INPUT]}},
            ]
        },
        "template": {"metadata": {"labels": labels}, "spec": pod},
    }
    # Without publishNotReadyAddresses, a pod's name would not resolve while it starts.
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
    service["ports"] = [{"name": purpose, "port": port} for purpose, port in ports.items()]
    metadata: dict[str, Any] = {"name": name, "labels": labels}
    metadata |= {"namespace": _checked(settings.namespace, "--namespace")} if settings.namespace else {}
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": job},
    ]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    """kubectl takes y and 1e-3 for other types, though PyYAML does not, and so would not quote them."""
    is_plain = re.fullmatch(r"[A-Za-z][A-Za-z/.-]{3,}|--[a-z-]+", text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_plain else '"')


_Dumper.add_representer(str, _text)


def submit(settings: SubmitSettings, arguments: list[str], config: TrainConfig) -> None:
    if not settings.image:
        raise InputError("--scheduler kubernetes needs --image, a container image that has daliclip")
    objects = manifests(settings, arguments, config)
    text = yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=10**6)
    if settings.dry_run:
        print(text, end="")
        return
    if not shutil.which("kubectl"):
        raise InputError("kubectl was not found. Install it, or see the manifests with --dry-run.")
    _remove_ended_job(objects[-1]["metadata"]["name"], settings.namespace)
    print(_kubectl("apply", "-f", "-", given=text), end="")


def _kubectl(*arguments: str, given: str = "") -> str:
    done = subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"kubectl refused the job: {done.stderr.strip()[-2000:]}")
    return done.stdout


def _remove_ended_job(name: str, namespace: str | None) -> None:
    """Applying a Job that exists starts nothing."""
    job = ["job", name, *(["--namespace", namespace] if namespace else [])]
    if not (stored := _kubectl("get", *job, "--ignore-not-found", "-o", "json").strip()).startswith("{"):
        return
    conditions = json.loads(stored).get("status", {}).get("conditions") or ()
    if not any(
        condition["type"] in ("Complete", "Failed") and condition["status"] == "True" for condition in conditions
    ):
        raise InputError(f"the job {name} is still running or queued. To replace it: kubectl delete {' '.join(job)}")
    print(_kubectl("delete", *job, "--cascade=foreground"), end="")
