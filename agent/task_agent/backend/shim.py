"""The shim's entry point. Its code is in a module, since Python caches no bytecode for a script."""

import os
import sys

if __name__ == "__main__":
    # Not by way of `task_agent.backend`, whose imports would delay every task.
    sys.path.append(os.path.dirname(__file__))
    from wrapper.shim_main import main  # type: ignore[import-not-found]

    main()
