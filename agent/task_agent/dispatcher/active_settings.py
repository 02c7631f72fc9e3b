"""The settings that are in force: those of the configuration files, plus profiles.

A profile is a named set of queues that a command line such as `daemon --queue` has added.
"""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from task_agent.config.loading import load_settings
from task_agent.dispatcher.profile_marks import is_abandoned
from task_agent.dispatcher.store import Store, StoreFailed
from task_agent.model.errors import InvalidConfig
from task_agent.model.settings import AgentSettings, QueueSettings, Settings
from task_agent.node.clock import boot_id
from task_agent.node.paths import Paths

Profiles = dict[str, tuple[QueueSettings, ...]]


class ActiveSettings:
    def __init__(self, paths: Paths, store: Store) -> None:
        self._paths, self._store = paths, store
        self.on_change: Callable[[], None] = lambda: None
        self.problem: str | None = None  # why the last reload failed
        self.removed_queues: set[str] = set()  # by the last start or reload
        last = store.recall("settings", Settings)
        self._settings = last or Settings(agent=AgentSettings(), queues={})
        stored = store.recall("profiles", Profiles) or {}
        profiles = {name: queues for name, queues in stored.items() if not is_abandoned(paths, name)}
        # A dispatcher that crashed comes back with the settings that were in force, whatever the files say by now.
        crashed = store.recall("supervisor", str) == _supervisor_id()
        self._apply(last if last and crashed else load_settings(paths.config), profiles)

    def reload(self, load: Callable[[], Settings] | None = None) -> None:
        """Read the files again, or call `load`. If they are bad, keep the old settings and raise InvalidConfig."""
        try:
            self._apply(load() if load else load_settings(self._paths.config), self.profiles)
        except InvalidConfig as error:
            self.problem = f"the last reload failed, and the old settings are in force: {error.message}"
            raise InvalidConfig(f"{error.message}\nThe old settings stay in force.", error.hint) from error
        self.problem = None
        self.on_change()

    def set_profile(self, name: str, queues: tuple[QueueSettings, ...] | None) -> bool:
        """Add or replace a profile, or remove it if `queues` is None. Return whether it existed."""
        existed = name in self.profiles
        others = {key: value for key, value in self.profiles.items() if key != name}
        self._apply(self._settings, others if queues is None else {**others, name: queues})
        self.on_change()
        return existed

    def drop_abandoned_profiles(self) -> None:
        """Remove the profiles of foreground commands that have ended."""
        for name in list(self.profiles):
            if is_abandoned(self._paths, name):
                self.set_profile(name, None)

    def _apply(self, settings: Settings, profiles: Profiles) -> None:
        queues = [*settings.queues.values(), *itertools.chain(*profiles.values())]
        names = [queue.name for queue in queues]
        for name in names:
            if names.count(name) > 1:
                raise InvalidConfig(f'the queue "{name}" is defined twice', "rename one, or stop the other's profile")
        if profiles != (self._store.recall("profiles", Profiles) or {}):
            self._store.remember("profiles", profiles)
        with suppress(StoreFailed), self._store.transaction():  # a daemon must be able to start on a full disk
            self._store.remember("settings", settings)
            self._store.remember("supervisor", _supervisor_id())
        if settings is not self._settings:
            self.removed_queues = self._settings.queues.keys() - settings.queues.keys()
        self._settings = settings
        self.profiles: Profiles = profiles
        self.agent, self.queues = settings.agent, queues


def _supervisor_id() -> str:
    """Return a text that differs for each run of the daemon, even in a container, where pids repeat."""
    start_time = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{boot_id()} {os.getppid()} {start_time}"
