"""The settings that are in force: those of the files, and the profiles that command lines have added."""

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


class Configuration:
    """`changed` is called after each change but the first."""

    def __init__(self, paths: Paths, store: Store, changed: Callable[[], None]) -> None:
        self._paths, self._store, self._changed = paths, store, changed
        self.problem = ""
        stored = store.recall("profiles", Profiles) or {}
        # A dispatcher that crashed comes back with the settings that were in force, whatever the files say by now.
        crashed = store.recall("supervisor", str) == _supervisor()
        last = store.recall("settings", Settings)
        self._settings = last or Settings(agent=AgentSettings(), queues={})
        self.removed_queues: set[str] = set()  # by the last start or reload
        profiles = {name: queues for name, queues in stored.items() if not is_abandoned(paths, name)}
        self._adopt(last if last and crashed else load_settings(paths.config), profiles)

    def reload(self) -> None:
        try:
            self._adopt(load_settings(self._paths.config), self.profiles)
        except InvalidConfig as error:
            self.problem = f"the last reload failed, and the old settings are in force: {error.message}"
            raise InvalidConfig(f"{error.message}\nThe old settings stay in force.", error.hint) from error
        self.problem = ""
        self._changed()

    def set_profile(self, name: str, queues: tuple[QueueSettings, ...] | None) -> bool:
        """None removes it. Returns whether it existed."""
        existed = name in self.profiles
        others = {key: value for key, value in self.profiles.items() if key != name}
        self._adopt(self._settings, others if queues is None else {**others, name: queues})
        self._changed()
        return existed

    def drop_abandoned_profiles(self) -> None:
        for name in list(self.profiles):
            if is_abandoned(self._paths, name):
                self.set_profile(name, None)

    def _adopt(self, settings: Settings, profiles: Profiles) -> None:
        queues = [*settings.queues.values(), *itertools.chain(*profiles.values())]
        names = [queue.name for queue in queues]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InvalidConfig(f'the queue "{twice[0]}" is defined twice', "rename one, or stop the other's profile")
        if profiles != (self._store.recall("profiles", Profiles) or {}):
            self._store.remember("profiles", profiles)
        with suppress(StoreFailed), self._store.transaction():  # a daemon must be able to start on a full disk
            self._store.remember("settings", settings)
            self._store.remember("supervisor", _supervisor())
        if settings is not self._settings:
            self.removed_queues = self._settings.queues.keys() - settings.queues.keys()
        self._settings = settings
        self.profiles: Profiles = profiles
        self.agent, self.queues = settings.agent, queues


def _supervisor() -> str:
    """Tells one run of the daemon from the next, also in a container, where pids repeat."""
    started = Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[19]
    return f"{boot_id()} {os.getppid()} {started}"
