"""Label assignment: which anchors, in which cells, answer for each label."""

from gridsight.assign.compatible import build_targets
from gridsight.assign.matching import Grids, Matches, Positives, match, worst_ratio
from gridsight.assign.targets import Targets

__all__ = ["Grids", "Matches", "Positives", "Targets", "build_targets", "match", "worst_ratio"]
