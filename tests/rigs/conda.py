"""A conda channel on the local disk, with real packages that are built on the spot."""

import hashlib
import io
import json
import tarfile


class Channel:
    def __init__(self, path):
        self.path, self.url, self.records = path, path.as_uri(), {}
        (path / "noarch").mkdir(parents=True)
        self._index()

    def add(self, name, version="1.0", files=None, depends=()):
        """By default it holds a program, `name`, that prints its version."""
        files = files or {f"bin/{name}": f"#!/bin/sh\necho {name} {version}\n"}
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": list(depends)}
        record |= {"subdir": "noarch", "noarch": "generic"}
        paths = [
            {"_path": path, "path_type": "hardlink", "sha256": _sha256(text.encode()), "size_in_bytes": len(text)}
            for path, text in files.items()
        ]
        info = {"info/index.json": record, "info/paths.json": {"paths": paths, "paths_version": 1}}
        archive = self.path / f"noarch/{name}-{version}-0.tar.bz2"
        with tarfile.open(archive, "w:bz2") as tar:
            for path, text in {**{path: json.dumps(data) for path, data in info.items()}, **files}.items():
                member = tarfile.TarInfo(path)
                member.size, member.mode = len(text), 0o755
                tar.addfile(member, io.BytesIO(text.encode()))
        self.records[archive.name] = record | {"sha256": _sha256(archive.read_bytes()), "size": archive.stat().st_size}
        self._index()

    def _index(self):
        (self.path / "noarch/repodata.json").write_text(json.dumps({"packages": self.records}))


def _sha256(data):
    return hashlib.sha256(data).hexdigest()
