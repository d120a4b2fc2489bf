"""Simulators for the kubelet and the KubeRay operator, which run the manifests' pods as local processes.

Service names resolve to loopback, and volumes are directories. What KubeRay and the PostgreSQL image would add
(``ray start`` and its variables, the autoscaler's container and role, ``initdb``) is reproduced here from their source
and documentation. Ray's real autoscaler decides which workers exist, through a real API server.
"""

import json
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import yaml

from tests.fixtures.kubernetes import read_secrets, render_manifests, run_kubectl
from tests.fixtures.ray_nodes import RAY_STARTED_MESSAGE, create_ray_home, make_agent_port_options
from tests.fixtures.services import REPOSITORY_ROOT, ManagedProcess, wait_until

POSTGRES_BIN_DIRECTORY = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
SERVICE_ACCOUNT_DIRECTORY = Path("/var/run/secrets/kubernetes.io/serviceaccount")
HEAD_ADDRESS = "127.0.0.2"
GCS_ADDRESS = f"{HEAD_ADDRESS}:6379"
DASHBOARD_URL = f"http://{HEAD_ADDRESS}:8265"
MLFLOW_URL = "http://mlflow:5000"
RECONCILE_INTERVAL_SECONDS = 2

# Linux shares CPU time between sessions, as it does between pods. Ray fails if its agent takes 15 s to start.
POD_COMMAND_PREFIX = ["setsid"]
# A worker that shared Ray's directory with the head would replace the driver's copy of `--working-dir` with its own.
PRIVATE_RAY_DIRECTORY_PREFIX = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /tmp/ray && exec "$@"', "-"]

AUTOSCALER_ROLE_RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["get", "list", "watch", "patch"]},
    {"apiGroups": [""], "resources": ["pods/resize"], "verbs": ["patch"]},
    {"apiGroups": ["ray.io"], "resources": ["rayclusters"], "verbs": ["get", "patch"]},
]
RUNNING_POD_STATUS = {
    "phase": "Running",
    "containerStatuses": [
        {"name": "ray", "image": "", "imageID": "", "ready": True, "restartCount": 0, "state": {"running": {}}}
    ],
}


def call_kubernetes_api(*args, body=None):
    """Run kubectl in the ``segcore`` namespace with ``body`` as JSON on stdin, and return its output."""
    process = run_kubectl("-n", "segcore", *args, stdin=json.dumps(body) if body else None)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_image_env():
    """Return the variables of the Dockerfile's last ENV instruction, except those that refer to other variables."""
    match = re.search(r"ENV HOME=(.*?)\nWORKDIR", (REPOSITORY_ROOT / "Dockerfile").read_text(), re.DOTALL)
    assert match
    return dict(token.split("=") for token in shlex.split(match[1]) if "=" in token and "$" not in token)


class PodSimulator:
    """Runs the containers of the CPU overlay as local processes.

    Args:
        directory: The API server's directory. Each container gets a subdirectory of it as its home.
    """

    def __init__(self, directory: Path):
        self.directory = directory
        self.processes: list[ManagedProcess] = []
        self.resources = {
            (resource["kind"], resource["metadata"]["name"]): resource for resource in render_manifests("overlays/cpu")
        }
        self.config_maps = {
            name: resource["data"] for (kind, name), resource in self.resources.items() if kind == "ConfigMap"
        }
        self.secrets = read_secrets()
        self.auth_env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.secrets["ray-token"]["auth_token"]}
        self._image_env = read_image_env()

    def get_spec(self, kind, name):
        return self.resources[kind, name]["spec"]

    def get_pod_template(self, kind, name):
        return self.get_spec(kind, name)["template"]

    def make_container_process(
        self, name, template, command=None, extra_env=None, is_init_container=False, command_prefix=()
    ) -> ManagedProcess:
        """Return a process for the first container of a pod template, which is not started yet."""
        pod_spec = template["spec"]
        container = pod_spec["initContainers" if is_init_container else "containers"][0]
        home = self.directory / name
        env = self._resolve_env(container)
        command = command or container.get("command") or container["args"]
        # Kubernetes expands $(VARIABLE) in a container's command.
        command = [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], arg) for arg in command]

        for mount in container.get("volumeMounts", ()):
            volume_path = self._create_volume(pod_spec, mount["name"], home)
            mount_path = mount["mountPath"]
            command = [arg.replace(f"={mount_path}", f"={volume_path}") for arg in command]
            env = {key: re.sub(f"^{mount_path}", str(volume_path), value) for key, value in env.items()}

        process_env = create_ray_home(home) | self._image_env | env | (extra_env or {})
        # The checkout replaces the image's installation of segcore.
        process_env["PYTHONPATH"] = ":".join(filter(None, [str(REPOSITORY_ROOT), env.get("PYTHONPATH")]))
        shutil.copytree(REPOSITORY_ROOT / "jobs", home / "jobs", dirs_exist_ok=True)
        process = ManagedProcess([*command_prefix, *command], home / "log", process_env, cwd=home, inherit_env=False)
        self.processes.append(process)
        return process

    def start_postgres(self, stack: ExitStack):
        """Initialize and start PostgreSQL as its image's entry point does. Closing ``stack`` stops it."""
        template = self.get_pod_template("StatefulSet", "postgres")
        server = self.make_container_process("postgres", template, command_prefix=["setpriv", "--reuid=postgres"])
        env = server.env
        env["PATH"] = f"{POSTGRES_BIN_DIRECTORY}:{env['PATH']}"
        user = env["POSTGRES_USER"]
        password = env["POSTGRES_PASSWORD"]

        password_path = self.directory / "postgres/password"
        password_path.write_text(password)
        shutil.chown(Path(env["PGDATA"]).parent, "postgres")
        initdb = ["initdb", "--auth=scram-sha-256", "--encoding=UTF8"]
        initdb += [f"--username={user}", f"--pwfile={password_path}"]
        subprocess.run(initdb, env=env, user="postgres", check=True, cwd="/")

        stack.enter_context(server)
        probe = template["spec"]["containers"][0]["readinessProbe"]["exec"]["command"]
        wait_until(lambda: subprocess.run(probe, env=env).returncode == 0, description="PostgreSQL")
        createdb = ["createdb", "--host=127.0.0.1", f"--username={user}", user]
        subprocess.run(createdb, env=env | {"PGPASSWORD": password}, check=True)

    def _resolve_env(self, container):
        env: dict[str, str] = {}
        for source in container.get("envFrom", ()):
            if "configMapRef" in source:
                env |= self.config_maps[source["configMapRef"]["name"]]
            else:
                env |= self.secrets[source["secretRef"]["name"]]
        for variable in container.get("env", ()):
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            if reference:
                env[variable["name"]] = self.secrets[reference["name"]][reference["key"]]
            else:
                env[variable["name"]] = variable["value"]
        return env

    def _create_volume(self, pod_spec, volume_name, home):
        """Create a volume's directory, with the files of its ConfigMap if it has one, and return its path."""
        path = home / volume_name
        path.mkdir(parents=True, exist_ok=True)
        for volume in pod_spec.get("volumes", ()):
            if volume["name"] == volume_name and "configMap" in volume:
                config_map = volume["configMap"]
                if config_map.get("optional") and config_map["name"] not in self.config_maps:
                    continue
                for filename, content in self.config_maps[config_map["name"]].items():
                    (path / filename).write_text(content)
        return path


class FakeKubeRayOperator:
    """Starts a RayCluster's head and autoscaler, and then keeps as many worker pods running as ``replicas`` says."""

    def __init__(self, pods: PodSimulator, name, spec):
        self._pods = pods
        self._name = name
        self._spec = spec
        self._processes: list[ManagedProcess] = []
        self._workers_by_pod_name: dict[str, ManagedProcess] = {}
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._run_reconcile_loop)

    def __enter__(self) -> Self:
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": self._name}}
        call_kubernetes_api("apply", "-f", "-", body=cluster | {"spec": self._spec})
        self._create_autoscaler_credentials()

        head_pod_name = f"{self._name}-head"
        options = ["--head", "--no-monitor", "--dashboard-host=0.0.0.0", f"--node-ip-address={HEAD_ADDRESS}"]
        head = self._start_pod(head_pod_name, "head", "headgroup", self._spec["headGroupSpec"], options)
        wait_until(lambda: RAY_STARTED_MESSAGE in head.output, description="the head")
        self._start_autoscaler(head_pod_name, head)
        self._thread.start()
        return self

    def __exit__(self, *exception_info):
        self._stop_event.set()
        self._thread.join()
        for process in self._processes:
            process.kill()

    def get_replica_counts(self):
        return {group["groupName"]: group["replicas"] for group in self._fetch_worker_groups()}

    def set_max_replicas(self, count):
        """Limit the first worker group to ``count`` pods."""
        patch = [{"op": "replace", "path": "/spec/workerGroupSpecs/0/maxReplicas", "value": count}]
        call_kubernetes_api("patch", "raycluster", self._name, "--type=json", "-p", json.dumps(patch))

    def make_submit_process(self, entrypoint) -> ManagedProcess:
        """Return a process that submits ``entrypoint`` as a RayJob's submitter pod does. It is not started yet."""
        template = self._pods.get_spec("RayJob", "demo")["submitterPodTemplate"]
        command = ["bash", "-c", f"ray job submit --address {DASHBOARD_URL} -- {entrypoint}"]
        env = self._pods.auth_env | {"PYTHONUNBUFFERED": "1"}
        return self._pods.make_container_process(f"submitter-{len(self._pods.processes)}", template, command, env)

    def run_job(self, entrypoint) -> str:
        """Submit ``entrypoint``, assert that it succeeds, and return its log."""
        return self.make_submit_process(entrypoint).run_to_success(timeout=900)

    def _create_autoscaler_credentials(self):
        """Grant the head's service account the autoscaler's role, and write its token where a pod would find it."""
        name = self._name
        role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": name}}
        call_kubernetes_api("apply", "-f", "-", body=role | {"rules": AUTOSCALER_ROLE_RULES})
        account = self._spec["headGroupSpec"]["template"]["spec"]["serviceAccountName"]
        call_kubernetes_api("create", "rolebinding", name, f"--role={name}", f"--serviceaccount=segcore:{account}")
        SERVICE_ACCOUNT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        (SERVICE_ACCOUNT_DIRECTORY / "token").write_text(call_kubernetes_api("create", "token", account).strip())
        shutil.copy(self._pods.directory / "certs/apiserver.crt", SERVICE_ACCOUNT_DIRECTORY / "ca.crt")

    def _start_autoscaler(self, head_pod_name, head: ManagedProcess):
        command = ["ray", "kuberay-autoscaler", f"--cluster-name={self._name}", "--cluster-namespace=segcore"]
        command.append(f"--gcs-address={GCS_ADDRESS}")
        env = head.env | {"RAY_HEAD_POD_NAME": head_pod_name, "KUBERAY_CRD_VER": "v1"}
        autoscaler = ManagedProcess(command, head.log_path.with_name("autoscaler.log"), env, inherit_env=False)
        self._pods.processes.append(autoscaler)
        self._processes.append(autoscaler.start())

    def _fetch_worker_groups(self):
        cluster = json.loads(call_kubernetes_api("get", "raycluster", self._name, "-ojson"))
        return cluster["spec"]["workerGroupSpecs"]

    def _run_reconcile_loop(self):
        while not self._stop_event.wait(RECONCILE_INTERVAL_SECONDS):
            # KubeRay replaces a pod whose Ray container has exited. On a busy machine, Ray's startup can time out.
            self._delete_workers([name for name, pod in self._workers_by_pod_name.items() if not pod.is_running()])
            for group in self._fetch_worker_groups():
                self._delete_workers(group.get("scaleStrategy", {}).get("workersToDelete", []))
                self._start_missing_workers(group)

    def _delete_workers(self, pod_names):
        for pod_name in set(pod_names) & set(self._workers_by_pod_name):
            self._workers_by_pod_name.pop(pod_name).kill()
            call_kubernetes_api("delete", "pod", pod_name, "--force")

    def _start_missing_workers(self, group):
        group_name = group["groupName"]
        prefix = f"{self._name}-{group_name}-"
        running_count = sum(pod_name.startswith(prefix) for pod_name in self._workers_by_pod_name)
        for _ in range(group["replicas"] - running_count):
            index = len(self._processes)
            pod_name = f"{prefix}{index}"
            options = [f"--address={GCS_ADDRESS}", f"--node-ip-address=127.0.0.{10 + index}"]
            self._workers_by_pod_name[pod_name] = self._start_pod(pod_name, "worker", group_name, group, options)

    def _start_pod(self, pod_name, node_type, group_name, group, options) -> ManagedProcess:
        """Create a Ray pod in the API server, and run ``ray start`` for it with the additional ``options``."""
        template = group["template"]
        ray_labels = {"ray.io/cluster": self._name, "ray.io/node-type": node_type, "ray.io/group": group_name}
        metadata = {"name": pod_name, "labels": template["metadata"]["labels"] | ray_labels}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
        call_kubernetes_api("create", "-f", "-", body=pod)
        status_patch = json.dumps({"status": RUNNING_POD_STATUS})
        call_kubernetes_api("patch", "pod", pod_name, "--subresource=status", "--type=merge", "-p", status_patch)

        kubeconfig = yaml.safe_load((self._pods.directory / "config").read_text())
        api_server_url = kubeconfig["clusters"][0]["cluster"]["server"]
        env = self._pods.auth_env | {
            "RAY_CLUSTER_NAME": self._name,
            "RAY_CLUSTER_NAMESPACE": "segcore",
            "RAY_CLOUD_INSTANCE_ID": pod_name,
            "RAY_NODE_TYPE_NAME": group_name,
            "RAY_enable_autoscaler_v2": "true",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT_HTTPS": api_server_url.rpartition(":")[2],
        }
        command = ["ray", "start", "--block", *options, *_build_group_options(group), *make_agent_port_options()]
        prefix = POD_COMMAND_PREFIX if node_type == "head" else POD_COMMAND_PREFIX + PRIVATE_RAY_DIRECTORY_PREFIX
        process = self._pods.make_container_process(pod_name, template, command, env, command_prefix=prefix).start()
        self._processes.append(process)
        return process


def _build_group_options(group):
    """Return the ``ray start`` options that KubeRay derives from a head or worker group."""
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    params = {"num-cpus": limits["cpu"], "num-gpus": limits.get("nvidia.com/gpu", 0)} | group["rayStartParams"]
    if "labels" in group:
        params["labels"] = ",".join(f"{key}={value}" for key, value in group["labels"].items())
    return [f"--{name}={value}" for name, value in params.items()]
