"""No way of printing a secret gets past the mask."""

import html
import json
import shlex
import subprocess
from urllib.parse import quote, urlencode

import pytest
import yaml

from task_agent.model.logs import Part
from task_agent.model.secrets import mask_secrets
from task_agent.node.disk.files import append
from task_agent.node.logs.secret_list import add_secrets
from tests.unit.node.logs.helpers import shown


def bash(script, value):
    return subprocess.run(["bash", "-c", script, "", value], capture_output=True, env={"LC_ALL": "C.UTF-8"}, text=True)


PRINTERS = {
    "strip": str.strip,
    "repr": repr,
    "repr within a text": lambda value: repr(f'he said "{value}"'),
    "ascii": ascii,
    "bytes": lambda value: str(value.encode()),
    "json": json.dumps,
    "json in UTF-8": lambda value: json.dumps(value, ensure_ascii=False),
    "repr of json": lambda value: repr(json.dumps({"a": value})),
    "url": quote,
    "query": lambda value: urlencode({"a": value}),
    "shlex": shlex.quote,
    "html": html.escape,
    "yaml": lambda value: yaml.dump(value, allow_unicode=True),
    "set -x": lambda value: bash('set -x; : "$1"', value).stderr,
    "printf %q": lambda value: bash('printf %q "$1"', value).stdout,
}


@pytest.mark.parametrize("printer", PRINTERS)
def test_a_secret_is_masked_however_it_is_printed(folder, printer):
    secrets = [f"CANARY{odd}{n}CANARY{end}" for n, odd in enumerate("\\ä'\"/ &<😀$") for end in ("", " ")]
    secrets.append("CANARY '\"\\ä/+CANARY")
    add_secrets(folder, secrets[1::2] + secrets[-1:])  # each with a space at its end, which a program may trim
    text = "\n".join(map(PRINTERS[printer], secrets))
    append(folder.log(Part.TASK), text.encode())
    assert len(shown(folder, 7)) == len(text.encode())
    assert b"CANARY" not in shown(folder, 7)
    assert "CANARY" not in mask_secrets(text, secrets)
