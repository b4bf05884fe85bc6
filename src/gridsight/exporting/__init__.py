"""Writing a detector for other runtimes."""

from gridsight.exporting.run import export

__all__ = ["export"]
