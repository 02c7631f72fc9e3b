"""Rewording the agent's hints for users of the web UI: the task's fields replace command-line options."""

import re

FIELDS = {
    "--python": "the task's Binary field",
    "--requirements": "the task's Python Packages field",
    "--image": "the task's Container Image field",
}
_OPTION = re.compile(rf"(?<![\w-])({'|'.join(FIELDS)})(?![\w=-])")
_AGENT_MESSAGE = re.compile(r"task-agent: .*(\nhint: .*)?")


def reword_hint(message: str) -> str:
    return _OPTION.sub(lambda option: FIELDS[option[0]], message)


def reword_log(text: str) -> str:
    """Reword the agent's messages. What tools and the task have printed stays as it is."""
    return _AGENT_MESSAGE.sub(lambda message: reword_hint(message[0]), text)
