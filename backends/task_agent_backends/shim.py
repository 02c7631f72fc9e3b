"""Starts a shim. Python compiles a script anew at each run, so the code is in a module, whose bytecode is kept."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(__file__)))
    from task_agent_backends.shim_main import main

    main()
