"""A real etcd, API server, controller manager and scheduler, as four processes on loopback."""

import json
import os
import secrets
import socket
import ssl
import subprocess
import time
from pathlib import Path

import httpx

REPO = Path(__file__).resolve().parents[3]
TOOLS = REPO / ".tools"
BIN = TOOLS / "kubernetes" / "bin"

# Left out: those that watch over real nodes, and the endpoint controllers, which refuse loopback addresses.
CONTROLLERS = (
    "job deployment replicaset garbage-collector pod-garbage-collector namespace serviceaccount ttl-after-finished "
    "resourcequota disruption persistentvolume-binder persistentvolumeclaim-protection"
)
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


def wait_until(check, what, seconds=120):
    """The first true value of `check()`."""
    deadline = time.monotonic() + seconds
    while not (found := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.2)
    return found


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


class ControlPlane:
    def __init__(self, folder: Path):
        if not (BIN / "kube-apiserver").exists():
            raise RuntimeError(f"{BIN} has no kube-apiserver. Install it with `make .tools/kubernetes/installed`.")
        self.folder = folder
        self.processes: dict[str, subprocess.Popen] = {}
        self._etcd_port, self._peer_port, self._port = _free_ports(3)
        self.url = f"https://127.0.0.1:{self._port}"
        self.certificate = folder / "tls.crt"
        self.admin_kubeconfig = folder / "admin.kubeconfig"
        self.audit_log = folder / "audit.log"
        for command in (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj /CN=lab "
            "-addext subjectAltName=IP:127.0.0.1 -keyout tls.key -out tls.crt",
            "ecparam -name prime256v1 -genkey -noout -out accounts.key",
        ):
            subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
        token = secrets.token_hex(16)
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        (folder / "audit.json").write_text(json.dumps(AUDIT_POLICY))
        self.admin_kubeconfig.write_text(json.dumps(self.kubeconfig({"token": token})))
        self.http = httpx.Client(
            base_url=self.url,
            verify=ssl.create_default_context(cafile=self.certificate),
            headers={"Authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )

    def kubeconfig(self, user: dict) -> dict:
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        }

    def spawn(self, name, command, cwd=None):
        env = {**os.environ, "GOGC": "400"}  # the labs are short of CPU, and not of memory
        with (self.folder / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=cwd or self.folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def _start(self, program, **flags):
        self.spawn(program, [BIN / program, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())])

    def answers(self, path) -> bool:
        for name, process in self.processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"{name} exited:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")
        try:
            return self.http.get(path).is_success
        except httpx.TransportError:
            return False

    def start_etcd(self):
        client, peer = f"http://127.0.0.1:{self._etcd_port}", f"http://127.0.0.1:{self._peer_port}"
        self._start(
            "etcd",
            data_dir="etcd",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
            unsafe_no_fsync="true",
        )

    def start_api(self):
        self._start(
            "kube-apiserver",
            etcd_servers=f"http://127.0.0.1:{self._etcd_port}",
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self._port,
            endpoint_reconciler_type="none",
            tls_cert_file="tls.crt",
            tls_private_key_file="tls.key",
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://kubernetes.default.svc",
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
            service_cluster_ip_range="10.96.0.0/16",
            kubelet_preferred_address_types="InternalIP",
            disable_admission_plugins="TaintNodesByCondition",
            enable_admission_plugins="ExtendedResourceToleration",  # as on GKE and EKS
            audit_policy_file="audit.json",
            audit_log_path=self.audit_log,
            audit_log_maxsize=10_000,
        )
        wait_until(lambda: self.answers("/readyz"), "the API server")

    def start_controllers(self):
        shared = {
            "kubeconfig": self.admin_kubeconfig,
            "leader_elect": "false",
            "secure_port": 0,
            "kube_api_qps": 200,
            "kube_api_burst": 400,
        }
        names = ",".join(f"{name}-controller" for name in CONTROLLERS.split())
        self._start("kube-controller-manager", controllers=names, flex_volume_plugin_dir="flex", **shared)
        self._start("kube-scheduler", **shared)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def stop(self):
        for name in reversed(list(self.processes)):
            self.kill(name)
        self.http.close()
