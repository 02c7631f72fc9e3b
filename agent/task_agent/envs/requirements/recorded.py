"""Read the pip list that a source stored with a task, as its tools, agents and users write it."""

import re

from task_agent.backend import Job
from task_agent.envs.portable.lines import name_of
from task_agent.envs.requirements.pip_format import RequirementList, parse

# The tools that record a list add these to it once more. The last line for each counts.
_LISTED_TWICE = ("clearml", "trains", "nbconvert", "ipython")
_CONDA_ONLY = {"python", "cudatoolkit", "cpuonly", "pytorch-cuda", "pytorch-mutex"}
_CONDA_BLOCK = re.compile(r"^# *conda packages\s*$(.*?)(?=^# *pip packages|\Z)", re.I | re.M | re.S)


def split_at_conda_block(text: str) -> tuple[str, str, str]:
    """Split a list that was frozen in a conda environment into what precedes conda's packages, those, and the rest."""
    block = _CONDA_BLOCK.search(text)
    return (text[: block.start(1)], block[1], text[block.end(1) :]) if block else (text, "", "")


def read_recorded(job: Job, text: str, source: str, from_conda: str | None) -> RequirementList:
    """Read a recorded list. Those of conda's packages that no index has may be left out.

    `from_conda` has the lines that conda is known to have provided, or is None to trust the list's own block. Any other
    line in that block is a user's edit, and is required.
    """
    before, block, after = split_at_conda_block(text)
    block_lines = ["" if name_of(line.strip()) in _CONDA_ONLY else line for line in block.split("\n")]
    wanted = parse(before + "\n".join(block_lines) + after, source, job.root, job.setup.environment)
    provided = {line.replace(" ", "") for line in (block if from_conda is None else from_conda).splitlines()}
    optional = {name_of(line.strip()) for line in block_lines if line.strip().replace(" ", "") in provided}
    required = {name_of(line.strip()) for line in (before + after).splitlines()}
    wanted.optional = sorted(optional - required - {""})
    last = {name_of(line): line for line in wanted.lines}
    wanted.lines = [line for line in wanted.lines if name_of(line) not in _LISTED_TWICE or line == last[name_of(line)]]
    return wanted
