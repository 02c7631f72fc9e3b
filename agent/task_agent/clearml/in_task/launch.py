"""`python launch.py ARGS` prepares the entry point, then replaces itself with `python ARGS`.

It converts a notebook, expands variables in the arguments of `-m`, or fixes the lines that the SDK added to a script.
"""

import ast
import os
import sys

INJECTED = b'(__name__ != "__main__") or Task.init()\n'  # the last of the lines that the SDK puts on top of a script


# Magics and shell escapes become calls of a shell. It shares the script's variables, for `%%time` and its like.
NOTEBOOK_SHELL = b"""\
def _start_shell():
    import sys
    from IPython import InteractiveShell
    from traitlets.config import Config

    class Shell(InteractiveShell):
        def enable_gui(self, gui=None):  # there is no screen, and so no event loop
            pass

        def enable_matplotlib(self, gui=None):
            return super().enable_matplotlib("inline")

        def ask_exit(self):
            sys.exit()

    Shell.instance(user_module=sys.modules[__name__], config=Config(HistoryManager={"enabled": False}))
_start_shell()
"""


def below_future_imports(text: bytes, source: bytes) -> bytes:
    """Return the source with the text on top, but below any `__future__` imports, which must come first."""
    body = ast.parse(source).body if b"__future__" in source else []
    futures = [index for index, node in enumerate(body) if getattr(node, "module", None) == "__future__"]
    if not futures:
        return text + source
    if futures[-1] + 1 == len(body):
        return source + b"\n" + text
    following = body[futures[-1] + 1]
    at = min(node.lineno for node in [following, *getattr(following, "decorator_list", ())]) - 1
    lines = source.splitlines(keepends=True)
    return b"".join([*lines[:at], text, *lines[at:]])


def move_injection(path: str) -> None:
    """Move the SDK's lines below the `__future__` imports."""
    with open(path, "rb") as file:
        injection, found, rest = file.read().partition(INJECTED)
    if found and b"__future__" in rest and injection.count(b"\n") <= 2:
        source = below_future_imports(injection + INJECTED, rest)
        with open(path, "wb") as file:
            file.write(source)


def convert_notebook(path: str) -> str:
    """Write the notebook as a script beside it, and return the script's path."""
    import importlib

    source = importlib.import_module("nbconvert").PythonExporter().from_filename(path)[0].encode()
    if b"get_ipython()" in source or b"display(" in source:  # the shell's built-in names
        source = below_future_imports(NOTEBOOK_SHELL, source)
    script = os.path.splitext(path)[0] + ".ipynb.py"
    with open(script, "wb") as file:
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
