"""The audit: what the trainer's own assigner and augmentation make of a data set's labels."""

from gridsight.auditing.result import Audit
from gridsight.auditing.run import audit

__all__ = ["Audit", "audit"]
