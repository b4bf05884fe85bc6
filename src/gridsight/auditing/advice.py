"""What to do about an audit's result, as sentences and as flags for `gridsight train`."""

import shlex
from dataclasses import dataclass, field, replace

from gridsight.auditing.options import Options
from gridsight.auditing.placement import Setup
from gridsight.auditing.wording import counted, share
from gridsight.data.findings import Finding

WORTH_A_CHANGE = 0.005  # a smaller share of unmatched labels is left to the nearest-anchor rule
WIDEST_ANCHOR_T = 4.0


@dataclass(frozen=True)
class TrainFlags:
    """The settings that the audit shares with `gridsight train`."""

    data: str
    image_size: int
    model: tuple[str, ...] = ()  # such as ("--cfg", "yolov5s6")
    hyp: dict[str, float] = field(default_factory=dict)
    seed: int = 0
    skip_bad: bool = False

    def words(self) -> list[str]:
        words = ["--data", self.data, *self.model, "--img", str(self.image_size)]
        if self.hyp:
            words += ["--hyp", ",".join(f"{key}={value:.12g}" for key, value in self.hyp.items())]
        if self.seed:
            words += ["--seed", str(self.seed)]
        return words + ["--skip-bad"] * self.skip_bad


@dataclass(frozen=True)
class Advice:
    reasons: list[str]
    flags: list[str]

    @property
    def command(self) -> str:
        return shlex.join(["gridsight", "train", *self.flags])


def advise(
    labels: int, setup: Setup, options: Options, flags: TrainFlags, faults: list[Finding], leaks: int
) -> Advice:
    reasons = []
    if not labels or any(fault.kind == "no_labels" for fault in faults):
        reasons.append("Training will not start while a split has no usable labels. Correct its files first.")
    elif faults:
        reasons.append(
            f"Correct the {counted(len(faults), 'fault')} in the files, or training will not start. "
            "Until then, --skip-bad leaves those files out, as this audit did."
        )
        flags = replace(flags, skip_bad=True)
    if leaks:
        reasons.append(
            f"Remove the {counted(leaks, 'image')} repeated across splits: repeats flatter the scores."
        )

    left = options.anchor_t[setup.anchor_t].unmatched
    if options.refit and options.refit.automatic:
        before, left = left, options.refit.counts.unmatched
        reasons.append(
            f"Leave --noautoanchor off: training will refit the anchors, which takes the unmatched labels "
            f"from {before:,} to {left:,}."
        )
    elif labels and not left:
        reasons.append("The anchors suit these labels, so no setting needs to change.")
    if left:
        remedy = _remedy(left, setup, options, flags) if left >= WORTH_A_CHANGE * labels else None
        reason, flags = remedy or (
            f"By default, what still matches nothing ({share(left, labels)} of the labels) trains on its "
            "nearest anchor. Look those labels over: an odd size is often a slip.",
            flags,
        )
        reasons.append(reason)
    return Advice(reasons, flags.words())


def _remedy(left: int, setup: Setup, options: Options, flags: TrainFlags) -> tuple[str, TrainFlags] | None:
    """The cheapest single change that at least halves the `left` unmatched labels."""
    widest = flags.hyp | {"anchor_t": WIDEST_ANCHOR_T}
    changes = [
        (f"--hyp anchor_t={WIDEST_ANCHOR_T:g}", options.anchor_t[WIDEST_ANCHOR_T], replace(flags, hyp=widest))
    ]
    if options.refit:
        per_level = setup.anchors.shape[1]
        fitted = replace(flags, hyp=flags.hyp | {"anchors": per_level})
        changes.append((f"--hyp anchors={per_level}, which fits new anchors,", options.refit.counts, fitted))
    # Shrinking the pictures also helps large labels to match, but throws detail away.
    changes += [
        (
            f"--img {size}, at {(size / setup.image_size) ** 2:.1f} times the pixels,",
            counts,
            replace(flags, image_size=size),
        )
        for size, counts in options.image_size.items()
        if size > setup.image_size
    ]
    for name, counts, changed in changes:
        if counts.unmatched <= left / 2:
            bound = " or fewer" if counts.unmatched else ""  # training may also refit the anchors
            return f"Use {name} to cut the unmatched from {left:,} to {counts.unmatched:,}{bound}.", changed
    return None
