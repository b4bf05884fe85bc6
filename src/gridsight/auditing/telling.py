"""An audit in sentences: those that the terminal and the page share, and the terminal's summary."""

from gridsight.assign.anchors import REFIT_SHARE
from gridsight.auditing.result import Audit
from gridsight.auditing.wording import counted, share

EXAMPLES = 3


def verdict(audit: Audit) -> str:
    if not audit.labels:
        return "There are no usable labels."
    if not audit.unmatched:
        return "Every label matches an anchor."
    verb = "matches" if audit.unmatched == 1 else "match"
    of_all = f"{counted(audit.labels, 'label')} ({share(audit.unmatched, audit.labels)})"
    return f"{audit.unmatched:,} of {of_all} {verb} no anchor."


def fates(audit: Audit) -> dict[str, str]:
    """What becomes of the unmatched labels under each way of training. Empty if there are none."""
    refit = audit.options.refit
    if not audit.unmatched or refit is None:
        return {}
    if refit.automatic:
        left, start = refit.counts.unmatched, "refits the anchors"
    elif audit.unmatched < REFIT_SHARE * audit.labels:
        left, start = audit.unmatched, f"keeps the anchors, since under {REFIT_SHARE:.0%} of labels miss"
    else:
        left, start = audit.unmatched, "keeps the anchors, since refitted ones do no better"
    ours = f"{start}; unmatched labels take their nearest anchor ({left:,} of them)."
    theirs = f"{start}; unmatched labels train as background ({left:,} of them)."
    if not left:
        ours = theirs = f"{start}; every label then matches."
    ways = {"gridsight train": ours, "--recipe yolov5": theirs}
    if refit.automatic:
        ways["--noautoanchor"] = (
            f"skips the refit; unmatched labels ({audit.unmatched:,} of them) take their nearest anchor, "
            "or train as background under --recipe yolov5."
        )
    return ways


def caveats(audit: Audit) -> list[str]:
    """Where the audited labels are not quite those that training takes."""
    notes = []
    if audit.dataset.has_splits and audit.split.name != "train":
        notes.append(
            f"Training never assigns the {audit.split.name} split. This audit treats it as if it did."
        )
    elif "val" not in audit.dataset.splits:
        notes.append("There is no validation split, so training will hold some of these images out.")
    if audit.ignored:
        notes.append(
            f"Not counted, and never trained on: {counted(audit.ignored, 'crowd or difficult label')}."
        )
    return notes


def subject(audit: Audit) -> str:
    part = f"{audit.split.name} split" if audit.dataset.has_splits else "whole set"
    setup = audit.setup
    return (
        f"{part}, {counted(audit.images, 'image')} at {setup.image_size} px, anchors of {audit.model}, "
        f"anchor_t {setup.anchor_t:g}"
    )


def terminal_summary(audit: Audit) -> str:
    augmented = audit.augmented
    lines = [*audit.dataset.summary()]
    if audit.leaks:
        lines.append(f"  images identical to one in another split: {len(audit.leaks):,}")
        lines += [f"    {audit.place(leak.file)}: {leak.message}" for leak in audit.leaks[:EXAMPLES]]
    lines += ["", f"Audit: {subject(audit)}", *(f"  {note}" for note in caveats(audit))]
    if audit.labels:
        by_level = ", ".join(
            f"{level['positives']:,} at stride {level['stride']}" for level in audit.levels()
        )
        lines += [
            f"  {counted(audit.labels, 'label')} -> {counted(audit.candidates, 'candidate')} -> "
            f"{counted(audit.matches, 'anchor match')} -> {counted(audit.positives, 'positive')}",
            f"  Positives: {by_level}; against {counted(audit.negatives, 'negative')}",
            f"  Labels that share a cell and anchor: {audit.colliding:,} "
            f"({share(audit.colliding, audit.labels)})",
            f"  Augmentation drops {share(augmented.dropped, augmented.in_view)} of the labels in view "
            f"(--recipe yolov5: {share(augmented.dropped_by_yolov5, augmented.in_view)})",
        ]
    lines += ["", verdict(audit)]
    for label in audit.unmatched_labels(EXAMPLES):
        lines.append(f"  {audit.place(label['file'], label['line'])}: {label['message']}")
    if audit.unmatched > EXAMPLES:
        lines.append(f"  and {audit.unmatched - EXAMPLES:,} more, which --json lists")
    lines += [f"  `{way}` {fate}" for way, fate in fates(audit).items()]
    lines += ["", "Advice:", *(f"  {reason}" for reason in audit.advice.reasons), f"  {audit.advice.command}"]
    return "\n".join(lines)
