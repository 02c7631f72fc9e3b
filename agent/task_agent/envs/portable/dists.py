"""Read installed distributions from their .dist-info and .egg-info folders."""

import csv
import json
import os
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from .lines import canonical, without_login

_VALID_VERSION = re.compile(
    r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-zA-Z0-9]+([._-][a-zA-Z0-9]+)*)?"
)


class Distribution(NamedTuple):
    """One installed package."""

    name: str
    version: str
    info: Path
    metadata: Path

    @property
    def version_for_uv(self) -> str:
        """The version that uv is told. A vendor's 2.1.0a0+b5021ba is its build of 2.1.0, so must meet `>=2.1.0`."""
        return re.sub(r"(?<=\d)(a|b|rc|\.dev)\d[^+]*(?=\+)", "", self.version, count=1)

    def origin(self) -> "dict[str, Any]":
        """Return the contents of direct_url.json, which a package from an index does not have."""
        path = self.info / "direct_url.json"
        return dict(json.loads(path.read_text("utf-8"))) if path.is_file() else {}

    def record_git_origin(self, line: str) -> None:
        """Make `pip freeze` name the git URL in `line`, and not the checkout that the package was built in."""
        address, _, subdirectory = without_login(line[len("git+") :]).partition("#subdirectory=")
        url, _, commit = address.rpartition("@")
        origin: dict[str, Any] = {"url": url, "vcs_info": {"vcs": "git", "commit_id": commit}}
        if subdirectory:
            origin["subdirectory"] = subdirectory
        (self.info / "direct_url.json").write_text(json.dumps(origin), "utf-8")

    def files(self) -> "list[str]":
        record = self.info / "RECORD"
        rows = csv.reader(record.read_text("utf-8", "replace").splitlines() if record.is_file() else [])
        return [os.path.normpath(os.path.join(self.info.parent, row[0])) for row in rows if row]

    def frozen(self) -> str:
        """Return the package's line as `pip freeze` writes it, but with a version in place of a local path."""
        origin = self.origin()
        url = origin.get("url", "")
        if "vcs_info" in origin:
            url = "{vcs}+{0}@{commit_id}".format(url, **origin["vcs_info"])
        elif not url.startswith("http"):
            return f"{self.name}=={self.version}"
        subdirectory = "#subdirectory=" + origin["subdirectory"] if origin.get("subdirectory") else ""
        return f"{self.name} @ {url}{subdirectory}"

    def requires(self) -> "list[str]":
        return re.findall(r"(?m)^Requires-Dist: *(.*)", self.metadata.read_text("utf-8", "replace"))

    def remove(self) -> None:
        """Uninstall the package. Files that another package lists too, as variants of one library do, are kept."""
        others = {path for dist in installed([self.info.parent]).values() if dist != self for path in dist.files()}
        for path in set(self.files()) - others:
            with suppress(FileNotFoundError):
                os.unlink(path)
            with suppress(OSError):  # an empty folder would still be importable
                os.removedirs(os.path.dirname(path))
        shutil.rmtree(self.info, ignore_errors=True)


def installed(sites: "Iterable[str | Path]") -> "dict[str, Distribution]":
    """Return the packages in these folders, by name. The first folder that has one wins, as for `import`."""
    found: dict[str, Distribution] = {}
    for site in sites:
        for info in sorted(Path(site).glob("*.*-info")):
            metadata = next(filter(Path.is_file, (info / "METADATA", info / "PKG-INFO", info)), None)
            text = metadata.read_text("utf-8", "replace") if metadata else ""
            name, version = (re.search(rf"^{field}: *(\S+)", text, re.MULTILINE) for field in ("Name", "Version"))
            if metadata and name and version:
                key = canonical(name.group(1))
                found.setdefault(key, Distribution(key, version.group(1), info, metadata))
    return found


def with_versions_for_uv(text: str, below: "Iterable[Distribution]") -> str:
    """Replace each pin of a vendor's build in `text` with that package's `version_for_uv`."""
    for dist in below:
        if dist.version != dist.version_for_uv:
            public, _, local = map(re.escape, dist.version.partition("+"))
            name = dist.name.replace("-", "[-_.]")
            text = re.sub(
                rf"(?i)(\b{name}(?:\[.*?\])? ?\(?== ?){public}(\+{local})?(?![\w.+])",
                rf"\g<1>{dist.version_for_uv}",
                text,
            )
    return text


@contextmanager
def stand_ins_for_uv(below: "dict[str, Distribution]", site: Path) -> Iterator[None]:
    """Make uv see the packages `below` as installed in `site`, for the time of the block.

    uv looks in one folder only, so each of them gets a stand-in there: metadata that owns no file.
    """
    own = installed([site])
    markers, vendored = [], [dist for dist in below.values() if dist.version != dist.version_for_uv]
    for dist in below.values():
        if dist.name not in own and _VALID_VERSION.fullmatch(dist.version):
            info = site / f"{dist.name.replace('-', '_')}-{dist.version_for_uv}.dist-info"
            info.mkdir()
            text = dist.metadata.read_text("utf-8", "replace").replace(dist.version, dist.version_for_uv)
            (info / "METADATA").write_text(with_versions_for_uv(text, vendored), "utf-8")
            if "vcs_info" in dist.origin():
                shutil.copyfile(dist.info / "direct_url.json", info / "direct_url.json")
            markers.append(info / "STAND-IN")
            markers[-1].touch()
            (info / "RECORD").write_text("".join(f"{info.name}/{name},,\n" for name in [*os.listdir(info), "RECORD"]))
    try:
        yield
    finally:
        for marker in filter(Path.exists, markers):
            shutil.rmtree(marker.parent)
