"""The entry point of a daemon that was started in the background."""

import sys

from task_agent.model.errors import TaskAgentError
from task_agent.node.paths import Paths
from task_agent.supervisor.main import run_supervisor

try:
    run_supervisor(Paths.find())
except TaskAgentError as error:
    sys.exit(str(error))
