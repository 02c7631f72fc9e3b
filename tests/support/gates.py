"""Tasks that run until the test lets them go."""

from tests.support.waiting import wait_for

# Notes its start and its GPUs, waits for its gate, and exits with the code that is written there.
SCRIPT = 'echo "$1 $CUDA_VISIBLE_DEVICES" >>"$0/started"; echo begun; until [ -s "$0/$1" ]; do sleep 0.02; done; '
SCRIPT += 'echo ended; exit "$(cat "$0/$1")"'


class Gates:
    def __init__(self, agent):
        self.agent = agent
        self.folder = agent.root / "gates"
        self.folder.mkdir()
        (self.folder / "started").touch()

    def submit(self, name, *options):
        return self.agent.submit("--name", name, *options, "--", "sh", "-c", SCRIPT, self.folder, name)

    def release(self, name, code=0):
        (self.folder / name).write_text(str(code))

    def started(self):
        """(name, GPUs) of each start, in order."""
        return [tuple(line.split(" ")) for line in (self.folder / "started").read_text().splitlines()]

    def order(self):
        return [name for name, _ in self.started()]

    def wait_started(self, *names):
        wait_for(lambda: set(names) <= set(self.order()), f"{names} to start")
