"""Submitting: building the spec, taking the snapshot, and sending both to the dispatcher."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from msgspec.structs import replace

from task_agent.client.follow_ups import ParentTask
from task_agent.client.options import TaskOptions
from task_agent.client.project import find_project
from task_agent.client.snapshot import Snapshotter
from task_agent.client.spec import SpecBuilder
from task_agent.model.errors import TaskAgentError
from task_agent.model.sweeps import placeholders
from task_agent.model.task import InPlace, Snapshot, TaskSpec
from task_agent.node.paths import Paths
from task_agent.protocol import messages as m
from task_agent.protocol.connection import Connection
from task_agent.protocol.errors import SnapshotBaseMissing, UploadRequired


def submit(
    connection: Connection,
    paths: Paths,
    options: TaskOptions,
    folder: Path,
    variables: Mapping[str, str],
    notify: Callable[[str], None],
) -> tuple[str, ...]:
    """Submit a task or a sweep, and return the ids. See `Client.submit`."""
    parent = ParentTask.find(paths, variables)
    if parent:
        options = replace(options, arguments=parent.replace_program(options.arguments))
    builder = SpecBuilder(options, folder, variables)
    texts = (*builder.base.command.args, *builder.base.environment.values())
    for key in options.sweep:
        if not any(map(placeholders((key,)).search, texts)):
            notify(f"no argument holds {{{key}}}, so the tasks of the sweep differ only in their names")
    project = None if options.repo else find_project(folder, variables)
    token = m.new_token()  # the same for a snapshot that has to be sent again in full

    def send(spec: TaskSpec, packs: Sequence[Path] = (), base: Snapshot | None = None) -> tuple[str, ...]:
        if parent:
            spec = parent.make_independent(spec, folder)
        request = m.Submit(
            token,
            spec,
            queue=options.queue,
            after=tuple(options.after),
            sweep={key: tuple(values) for key, values in options.sweep.items()},
            base=base,
            project=_as_text(project.root) if project else None,
            real_paths=_real_paths(spec),
        )
        submitted = send_with_packs(connection, request, packs)
        for notice in submitted.notices:
            notify(notice)
        return submitted.ids

    if project is None:
        assert options.repo
        return send(builder.for_repository(options.repo))
    if options.in_place:
        return send(builder.for_running_in_place(project.root))
    spec, required_files = builder.for_snapshot(project.root)
    return Snapshotter(paths, project).submit(spec, required_files, send)


def send_with_packs(connection: Connection, request: m.Submit, packs: Sequence[Path]) -> m.Submitted:
    """Send the request with these pack files, and return the reply.

    Small packs travel in the request. Large ones are uploaded only when the dispatcher asks for them, which it does
    after it has checked the request, and again if it restarts during the upload.
    """
    sizes = tuple(pack.stat().st_size for pack in packs)
    inline = tuple(_read_chunks(packs, sizes)) if sum(sizes) <= m.MAX_CHUNK_BYTES else ()
    request = replace(request, pack_sizes=sizes, chunks=inline)
    while True:
        with suppress(UploadRequired):
            return _send_or_abort(connection, request)
        with suppress(UploadRequired):
            for chunk in _read_chunks(packs, sizes):
                connection.call(m.UploadChunk(request.token, chunk), timeout_s=None)


def _read_chunks(packs: Sequence[Path], sizes: Sequence[int]) -> Iterator[m.PackChunk]:
    for index, (pack, size) in enumerate(zip(packs, sizes, strict=True)):
        with pack.open("rb") as file:
            for offset in range(0, size, m.MAX_CHUNK_BYTES):
                yield m.PackChunk(index, offset, file.read(m.MAX_CHUNK_BYTES))
            if file.tell() != size:  # or the dispatcher would ask for the rest forever
                raise TaskAgentError(f"{pack} changed while it was being sent", "submit it again")


def _send_or_abort(connection: Connection, request: m.Submit) -> m.Submitted:
    """Send the request. After a KeyboardInterrupt, abort the tasks that it may have made all the same."""
    try:
        return connection.call(request, timeout_s=None)
    except KeyboardInterrupt:
        connection.close()  # it may be in the middle of a message
        # A new connection starts no daemon. Repeating the request is how to learn the ids.
        with closing(Connection(connection.transport)) as new, suppress(UploadRequired, SnapshotBaseMissing):
            new.call(m.Abort(new.call(request).ids))
        raise


def _real_paths(spec: TaskSpec) -> tuple[str, ...]:
    """Return where paths in the arguments and variables lead through links, which may be into another task's files."""
    texts = (*spec.command.args, *spec.environment.values())
    words = {word for text in texts for word in (text, *re.split(r"[\s=:,]", text))}
    paths = {word for word in words if word.startswith("/")}
    if isinstance(spec.code, InPlace):
        paths |= {os.path.join(spec.code.path, spec.workdir, word) for word in words if word}
    return tuple(map(_as_text, {os.path.realpath(path) for path in paths} - paths))


def _as_text(path: str | Path) -> str:
    """Return the path as valid UTF-8, which messages need."""
    return os.fsencode(path).decode(errors="replace")
