"""The errors that are meant for users. The command prints them without a traceback."""

from importlib.util import find_spec


class GridsightError(Exception):
    """Work that cannot go on. The message says why, and what to do."""

    exit_code = 1


class InputError(GridsightError, ValueError):
    """A file, flag or argument that cannot be used. The message names it and gives the remedy."""

    exit_code = 2


def require_extra(extra: str, *modules: str) -> None:
    """Stop with the install command unless all `modules`, which `extra` provides, are present."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise InputError(
            f'This needs {", ".join(missing)}. In your gridsight checkout, run: pip install ".[{extra}]"'
        )
