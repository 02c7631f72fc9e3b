"""`python launch.py ARGS` does what needs the checkout or the task's variables, then becomes `python ARGS`."""

import ast
import os
import sys

INJECTED = b'(__name__ != "__main__") or Task.init()\n'  # the last of the lines that the SDK puts on top of a script


def move_injection(path: str) -> None:
    """Below the `__future__` imports, which must come first."""
    with open(path, "rb") as file:
        injection, found, rest = file.read().partition(INJECTED)
    if not found or b"__future__" not in rest or injection.count(b"\n") > 2:
        return
    body = ast.parse(rest, path).body
    futures = [index for index, node in enumerate(body) if getattr(node, "module", None) == "__future__"]
    if futures and futures[-1] + 1 < len(body):
        following = body[futures[-1] + 1]
        at = min(node.lineno for node in [following, *getattr(following, "decorator_list", ())]) - 1
        lines = rest.splitlines(keepends=True)
        with open(path, "wb") as file:
            file.writelines([*lines[:at], injection, INJECTED, *lines[at:]])


def convert_notebook(path: str) -> str:
    import importlib

    source = importlib.import_module("nbconvert").PythonExporter().from_filename(path)[0]
    script = os.path.splitext(path)[0] + ".ipynb.py"
    with open(script, "w", encoding="utf-8") as file:
        if "get_ipython()" in source:  # magics and shell escapes
            file.write("from IPython import InteractiveShell; get_ipython = InteractiveShell.instance\n")
        file.write(source)
    return script


if __name__ == "__main__":
    args = sys.argv[1:]
    if args[0] == "-m":
        args = [os.path.expandvars(argument) for argument in args]
    elif args[0].endswith(".ipynb"):
        args[0] = convert_notebook(args[0])
    elif os.path.isfile(args[0]):
        move_injection(args[0])
    os.execv(sys.executable, [sys.executable, "-u", *args])
