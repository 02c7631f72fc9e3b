"""The parts of circus and tornado that the supervisor relies on and that they do not document.

If one of these fails after an upgrade, adapt `supervisor/` before raising the library's upper bound.
"""

import subprocess
import sys

import pytest

FORKS = """
import asyncio, os, signal, sys
from task_agent.supervisor import forking

def run_child(supervisor, role, arguments):
    print(role, *arguments, "is forked:", os.getppid() == supervisor, flush=True)
    os.kill(supervisor, signal.SIGUSR1)
    signal.pause()

def look():
    [process] = watcher.processes.values()  # the methods of circus's Process must all reach `_worker`
    print("alive:", process.is_alive(), process.pid != os.getpid(), process.children())
    arbiter.ctrl.ctrl_socket.bind(f"ipc://{sys.argv[1]}/again")
    quit()

def quit():
    arbiter.ctrl.dispatch((None, b'{"command": "quit"}'))
    loop.call_later(0.05, quit)

forking.run_child = run_child
asyncio.set_event_loop(loop := asyncio.new_event_loop())
arbiter = forking.ForkingArbiter([], f"ipc://{sys.argv[1]}/a", f"ipc://{sys.argv[1]}/b", multicast_endpoint="")
watcher = arbiter.add_watcher("name", "role", args=["argument"])
loop.add_signal_handler(signal.SIGUSR1, look)
arbiter.start().result()
print("left:", watcher.processes)
"""

TIMES = """
import asyncio, time
from tornado.ioloop import IOLoop, PeriodicCallback

asyncio.set_event_loop(asyncio.new_event_loop())
IOLoop.current().time = time.monotonic
time.time = lambda: 1 / 0
PeriodicCallback(IOLoop.current().stop, 1).start()
IOLoop.current().start()
print("called")
"""


@pytest.fixture
def run(tmp_path):
    def run(script):
        command = [sys.executable, "-c", script, "."]
        return subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, timeout=60, check=True).stdout

    return run


def test_circus_forks_its_children_and_takes_commands_from_its_own_process(run):
    assert run(FORKS).splitlines() == ["role argument is forked: True", "alive: True True []", "left: {}"]


def test_tornado_times_periodic_calls_by_the_clock_that_its_loop_is_given(run):
    assert run(TIMES) == "called\n"
