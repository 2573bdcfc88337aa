import json
import shutil
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import botocore.session
import jsonschema
import pytest
import yaml
from botocore.validate import ParamValidator

from tiltlab.config.loading import load_design
from tiltlab.runtime.cluster import fit_to

ROOT = Path(__file__).parents[2]
JOB, CLUSTER, VMS = (
    (ROOT / "cluster" / f"{name}.yaml").read_text() for name in ("rayjob", "raycluster", "vms")
)


def closed(schema):
    """As published, the schemas accept any misspelt field."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return (
        inner | {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else inner
    )


def assert_only_the_right_spelling_fits(schema, text, fields):
    validator = jsonschema.Draft4Validator(closed(schema))
    validator.validate(yaml.safe_load(text))
    for field in fields:
        assert not validator.is_valid(yaml.safe_load(text.replace(f"{field}:", f"{field}x:")))


@pytest.mark.parametrize(
    ("kind", "text"), [("rayjobs", JOB), ("rayclusters", CLUSTER)], ids=["job", "cluster"]
)
def test_the_manifests_fit_kuberays_schemas(public_data, kind, text):
    definition = yaml.load((public_data / "kuberay" / f"ray.io_{kind}.yaml").read_text(), yaml.CSafeLoader)
    [version] = [version for version in definition["spec"]["versions"] if version["name"] == "v1"]
    fields = ["mountPath", "authOptions", "maxReplicas", "idleTimeoutSeconds"]
    assert_only_the_right_spelling_fits(version["schema"]["openAPIV3Schema"], text, fields)


def test_the_job_and_the_standing_cluster_are_alike_and_name_the_tested_ray():
    spec = yaml.safe_load(CLUSTER)["spec"]
    assert spec == yaml.safe_load(JOB)["spec"]["rayClusterSpec"]
    assert f"ray=={spec['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


def test_the_jobs_study_fits_its_smallest_cluster():
    spec = yaml.safe_load(JOB)["spec"]
    _, _, study, *overrides, _, _ = spec["entrypoint"].split()
    [group] = spec["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    node = {"CPU": float(limits["cpu"]), "GPU": float(limits["nvidia.com/gpu"])}
    wanted = load_design(ROOT / study, overrides).config.resources
    at_once = fit_to([node] * group["minReplicas"], wanted).at_once
    assert at_once * wanted.workers <= group["maxReplicas"] * node["GPU"]


def test_the_vm_config_fits_rays_schema():
    schema = json.loads(distribution("ray").locate_file("ray/autoscaler/ray-schema.json").read_text())
    assert_only_the_right_spelling_fits(schema, VMS, ["auth_mode", "use_internal_ips", "min_workers"])


def test_the_containers_of_gpu_nodes_are_given_the_gpus_and_the_heads_asks_for_none():
    from ray.autoscaler._private.docker import docker_start_cmds

    docker = yaml.safe_load(VMS)["docker"]
    for role in ("head", "worker"):
        options = docker.get("run_options", []) + docker.get(f"{role}_run_options", [])
        command = docker_start_cmds(
            "ubuntu", docker["image"], {}, "tiltlab", options, "tiltlab", "~", "docker"
        )
        assert ("--gpus=all" in command) == (role == "worker")


def test_each_node_is_a_valid_request_to_ec2():
    shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape

    def problems(text):
        nodes = yaml.safe_load(text)["available_node_types"].values()
        requests = [node["node_config"] | {"MinCount": 1, "MaxCount": 1} for node in nodes]
        return "".join(ParamValidator().validate(request, shape).generate_report() for request in requests)

    assert problems(VMS) == ""
    assert "Volumesize" in problems(VMS.replace("VolumeSize", "Volumesize"))


def test_no_node_asks_for_a_public_address_once_ray_has_filled_in_its_request():
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces

    for node in _configure_from_network_interfaces(yaml.safe_load(VMS))["available_node_types"].values():
        [interface] = node["node_config"]["NetworkInterfaces"]
        assert interface["AssociatePublicIpAddress"] is False
        assert node["node_config"]["SubnetIds"] == [interface["SubnetId"]]


def test_the_image_has_the_projects_python():
    version = (ROOT / ".python-version").read_text().strip()
    assert f"FROM python:{version}-slim" in (ROOT / "cluster" / "Dockerfile").read_text()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_the_slurm_script_passes_shellcheck():
    result = subprocess.run(["shellcheck", ROOT / "cluster" / "slurm.sh"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
