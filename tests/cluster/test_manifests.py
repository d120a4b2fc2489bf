"""Every overlay and job in ``k8s/``, checked against a real API server with KubeRay's CRDs and Pod Security."""

import functools
import json
import os
import re
import shlex

import pytest
import yaml

from segcore.config.parsing import build_config, parse_setting_arguments
from segcore.sweeps.search_space import build_sweep_plan, parse_choices
from tests.fixtures.kubernetes import (
    install_kuberay_schemas,
    iter_pod_templates,
    make_secrets,
    read_secrets,
    render_manifests,
    requires_kubernetes_tools,
    run_kubectl,
    start_api_server,
)
from tests.fixtures.services import REPOSITORY_ROOT

pytestmark = requires_kubernetes_tools

TARGETS = [
    "overlays/cpu",
    "overlays/gpu",
    "overlays/gpu-role",
    "jobs/prepare",
    "jobs/train",
    "jobs/sweep",
    "jobs/predict",
    "jobs/custom-model",
    "jobs/distill",
]
STRICT_DRY_RUN_OPTIONS = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")

get_resources = functools.cache(render_manifests)  # The tests share the result, so they must not modify it.


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    with start_api_server(tmp_path_factory.mktemp("kubernetes")):
        install_kuberay_schemas()
        yield


def list_containers(target):
    containers = []
    for template in iter_pod_templates(get_resources(target)):
        containers += template["spec"]["containers"] + template["spec"].get("initContainers", [])
    return containers


def list_ray_cluster_specs(target):
    resources = get_resources(target)
    cluster_specs = [resource["spec"] for resource in resources if resource["kind"] == "RayCluster"]
    job_specs = [resource["spec"]["rayClusterSpec"] for resource in resources if resource["kind"] == "RayJob"]
    return cluster_specs + job_specs


def make_pod(name, template):
    """Convert a pod template to a Pod. A StatefulSet's template has no volumes, so claims are added for its mounts."""
    spec = template["spec"]
    mount_names = {mount["name"] for container in spec["containers"] for mount in container.get("volumeMounts", ())}
    claims = [{"name": mount_name, "persistentVolumeClaim": {"claimName": mount_name}} for mount_name in mount_names]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"volumes": claims} | spec}


@pytest.mark.parametrize("target", TARGETS)
def test_api_server_accepts_manifests(api_server, target):
    process = run_kubectl("apply", "-k", REPOSITORY_ROOT / "k8s" / target, *STRICT_DRY_RUN_OPTIONS)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("target", TARGETS)
def test_pod_security_accepts_every_pod(api_server, target):
    templates = iter_pod_templates(get_resources(target))
    pods = [make_pod(f"pod-{index}", template) for index, template in enumerate(templates)]
    process = run_kubectl("create", "-n", "segcore", "-f", "-", *STRICT_DRY_RUN_OPTIONS, stdin=yaml.safe_dump_all(pods))
    assert process.returncode == 0, process.stderr
    assert len(pods) >= 5


def test_api_server_rejects_misspelled_field(api_server):
    (ray_cluster,) = (resource for resource in get_resources("overlays/gpu") if resource["kind"] == "RayCluster")
    misspelled = yaml.safe_dump(ray_cluster).replace("tolerations", "tolerances")
    assert "tolerances" in run_kubectl("apply", "-f", "-", *STRICT_DRY_RUN_OPTIONS, stdin=misspelled).stderr


def test_pod_security_rejects_unrestricted_pod(api_server):
    process = run_kubectl("run", "root", "-n", "segcore", "--image=x", "--dry-run=server")
    assert "violates PodSecurity" in process.stderr


def test_make_secrets_creates_every_referenced_secret(api_server):
    secrets = read_secrets()
    references = re.findall(r'"secretKeyRef": (\{.*?\})', json.dumps(get_resources("overlays/cpu")))
    assert "auth_token" in secrets["ray-token"]
    assert references
    for reference in map(json.loads, references):
        assert reference["key"] in secrets[reference["name"]]


def test_make_secrets_keeps_existing_secrets(api_server):
    original_secrets = read_secrets()
    make_secrets("cpu")
    assert read_secrets() == original_secrets


def test_make_secrets_stores_and_renews_temporary_credentials(api_server):
    for token in ("first/+=", "renewed"):
        credentials = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "se cret", "AWS_SESSION_TOKEN": token}
        make_secrets("gpu", credentials)
        assert read_secrets()["s3"] == credentials


@pytest.mark.parametrize("target", TARGETS)
def test_nothing_is_exposed_outside_cluster(target):
    resources = get_resources(target)
    assert "Ingress" not in [resource["kind"] for resource in resources]
    assert not re.search("NodePort|LoadBalancer|hostPort|hostPath|hostNetwork", json.dumps(resources))


@pytest.mark.parametrize("target", TARGETS)
def test_manifests_contain_no_secret_values(target):
    assert "Secret" not in [resource["kind"] for resource in get_resources(target)]
    for container in list_containers(target):
        for variable in container.get("env", ()):
            if re.search("PASSWORD|SECRET|TOKEN", variable["name"]):
                assert "valueFrom" in variable


@pytest.mark.parametrize("target", TARGETS)
def test_containers_have_image_resources_and_mounts(target):
    for container in list_containers(target):
        assert container["image"] != "segcore", "The overlay did not replace the placeholder image."
        assert {"cpu", "memory"} <= container["resources"]["requests"].keys()
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()
        if container["name"] == "ray":
            assert {"/dev/shm", "/cache"} <= {mount["mountPath"] for mount in container["volumeMounts"]}


@pytest.mark.parametrize("target", TARGETS)
def test_ray_clusters_require_token_scale_to_zero_and_match_lock_file(target):
    requirements = (REPOSITORY_ROOT / "requirements.lock").read_text().splitlines()
    for spec in list_ray_cluster_specs(target):
        assert spec["authOptions"]["mode"] == "token"
        assert {group["minReplicas"] for group in spec["workerGroupSpecs"]} == {0}
        assert f"ray=={spec['rayVersion']}" in requirements


@pytest.mark.parametrize("target", ["overlays/cpu", "jobs/train", "jobs/sweep", "jobs/custom-model"])
def test_ray_job_can_resume_on_retry(target):
    (job_spec,) = (resource["spec"] for resource in get_resources(target) if resource["kind"] == "RayJob")
    script, *args = shlex.split(job_spec["entrypoint"])
    preset, setting_texts = parse_setting_arguments(args)
    choices = {key: parse_choices(key, text) for key, text in setting_texts.items()}
    config = build_config(build_sweep_plan(preset, choices).trial_settings[0])

    assert os.access(REPOSITORY_ROOT / script, os.X_OK)
    assert job_spec["backoffLimit"] > 0
    assert config.name
    assert config.storage.startswith("s3://")


def test_custom_model_code_is_mounted_in_head_and_all_worker_groups():
    resources = get_resources("jobs/custom-model")
    (config_map,) = (resource for resource in resources if "net.py" in resource.get("data", {}))
    (job,) = (resource for resource in resources if resource["kind"] == "RayJob")
    templates = list(iter_pod_templates(job["spec"]["rayClusterSpec"]))

    assert len(templates) == 3
    for template in templates:
        (container,) = template["spec"]["containers"]
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        (volume_name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/code")
        assert volumes[volume_name]["configMap"]["name"] == config_map["metadata"]["name"]
        assert {"name": "PYTHONPATH", "value": "/code"} in container["env"]
