"""Take apart and clean up single lines of a requirements file."""

import re


def canonical(name: str) -> str:
    """Return the normalized form of a package's name, as in PEP 503."""
    return re.sub(r"[-_.]+", "-", name).lower()


def name_of(line: str) -> str:
    """Return the canonical name of the line's package. It is empty for a path, a bare URL or an option."""
    match = re.match(r"([A-Za-z0-9][\w.-]*)\s*($|[\s\[=<>!~@;])", line)
    return canonical(match.group(1)) if match else ""


def path_of(line: str) -> str:
    """Return the folder or file that the line names. It is empty for any other kind of line."""
    match = re.match(r"(?:-e )?([./][^;[]*)", without_options(line))
    return match.group(1).strip() if match else ""


def without_options(line: str) -> str:
    """Remove the line's hashes and other options."""
    return line.partition(" --")[0]


def without_login(line: str) -> str:
    """Remove the user name and password from the line's URLs."""
    return re.sub(r"(?<=://)(?!git@)[^/\s]*@", "", line)
