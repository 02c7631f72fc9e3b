"""A real one-node Kubernetes with two make-believe GPUs. It has no Services, no DNS and no registry."""

import hashlib
import io
import json
import shutil
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

import yaml

from tests.rigs.cluster import Cluster
from tests.support.rigs import cached, conda_tools, debian_root, needs

MANIFESTS = Path(__file__).parents[2] / "packaging/kubernetes"
NAMESPACE = "task-agent"
NODE_ADDRESS = "10.99.0.1"  # where pods reach a server that runs in the rig's network
IMAGE = "localhost/rig/base:1"  # Debian with Python
BUSYBOX_IMAGE = "localhost/rig/busybox:1"
IMAGES = {
    IMAGE: ("debian", {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}),
    BUSYBOX_IMAGE: ("busybox", {"Env": ["PATH=/bin"]}),
    "localhost/rig/pause:1": ("busybox", {"Entrypoint": ["/bin/sleep", "2147483647"]}),
}


class Kubernetes(Cluster):
    """`kubeconfig` logs in as the service account of packaging/kubernetes/, with its Role and nothing more."""

    def __init__(self):
        needs("containerd", "ctr", "runc", "busybox", "openssl", "/usr/lib/cni/bridge", root=True)
        # Later kubelets refuse a machine with cgroup v1.
        programs = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
        self.tools = conda_tools("kubernetes", *programs, "etcd") / "bin"
        images = cached("kubernetes-images", IMAGES, _build_images) / "images.tar"
        super().__init__("kubernetes.sh", TOOLS=str(self.tools), IMAGES=str(images))
        self.env = {"KUBECONFIG": str(self.folder / "admin.conf"), "HOME": str(self.folder)}
        self.kubectl("apply", "--filename", MANIFESTS / "access.yaml")
        login = yaml.safe_load((self.folder / "admin.conf").read_text())
        login["users"][0]["user"]["token"] = self.kubectl("create", "token", "task-agent", "--duration=24h")
        login["contexts"][0]["context"]["namespace"] = NAMESPACE
        self.kubeconfig = self.folder / "agent.conf"
        self.kubeconfig.write_text(yaml.safe_dump(login))
        self.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")

    def kubectl(self, *args, stdin=None):
        return self.run(self.tools / "kubectl", "--namespace", NAMESPACE, *args, stdin=stdin)

    def get(self, kind, *args):
        return json.loads(self.kubectl("get", kind, "--output=json", *args))["items"]

    def apply(self, *objects):
        self.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all(objects))

    def requests(self):
        """The agent's calls so far, from the API server's audit log, such as `list pods` and `get pods/exec`."""
        events = map(json.loads, (self.folder / "audit.jsonl").read_text().split("\n")[:-1])
        targets = ((event["verb"], event.get("objectRef", {})) for event in events)
        return [f"{verb} {to.get('resource')}/{to.get('subresource', '')}".rstrip("/") for verb, to in targets]

    def close(self):
        super().close()
        for pattern in ("*/k8s.io/*/", "k8s.io/*/", "*/k8s.io", "k8s.io"):
            for cgroup in Path("/sys/fs/cgroup").glob(pattern):
                with suppress(OSError):  # in use, and so not ours
                    cgroup.rmdir()


def _build_images(folder):
    """An archive like the one that `docker save` writes."""
    unused = [f"--exclude=./{path}" for path in ("usr/share/doc", "usr/share/locale", "usr/share/man", "var/lib/apt")]
    programs = folder / "busybox/bin"
    programs.mkdir(parents=True)
    subprocess.run([shutil.copy(shutil.which("busybox"), programs), "--install", programs], check=True)
    with tarfile.open(folder / "images.tar", "w") as archive:

        def add(name, data):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
            return hashlib.sha256(data).hexdigest()

        roots = {"debian": debian_root(), "busybox": programs.parent}
        layers = {
            name: add(name, subprocess.check_output(["tar", "-C", root, *unused, "-c", "."]))
            for name, root in roots.items()
        }
        architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
        manifest = []
        for number, (tag, (layer, config)) in enumerate(IMAGES.items()):
            rootfs = {"type": "layers", "diff_ids": [f"sha256:{layers[layer]}"]}
            image = {"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}
            add(f"{number}.json", json.dumps(image).encode())
            manifest.append({"Config": f"{number}.json", "RepoTags": [tag], "Layers": [layer]})
        add("manifest.json", json.dumps(manifest).encode())
    shutil.rmtree(programs.parent)
