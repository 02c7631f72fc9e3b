"""The `doctor` command."""

import sys

import click

from task_agent.cli.output import json_option, print_json, printable
from task_agent.node.paths import Paths


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check that this machine can run tasks. If a check fails, say how to fix it and exit 1."""
    from task_agent.diagnostics import run_checks

    checks = []
    for check in run_checks(Paths.find()):
        checks.append(check)
        if not as_json:
            verdict = click.style("ok  ", fg="green") if check.ok else click.style("FAIL", fg="red", bold=True)
            click.echo(f"{verdict}  {printable(': '.join(filter(None, (check.subject, check.detail))))}")
            if not check.ok:
                click.echo(f"      fix: {printable(check.fix)}")
    if as_json:
        print_json(checks)
    sys.exit(0 if all(check.ok for check in checks) else 1)
