"""The audit as one self-contained HTML file."""

import base64
import hashlib
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from gridsight.auditing import telling
from gridsight.auditing.explorer import explorer_data
from gridsight.auditing.result import Audit, pixels
from gridsight.auditing.wording import counted, share, shortened
from gridsight.data.findings import FAULTS, NOTES, by_kind
from gridsight.files import replacing

# Limits on rows. With those on each text and on the pictures, they keep any page under 20 MB.
LABEL_ROWS, CLASS_ROWS, FINDING_ROWS = 500, 300, 100


def write_page(audit: Audit, path: Path) -> None:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"n": "{:,}".format, "g": "{:g}".format, "short": shortened}
    environment.filters["upper_first"] = lambda text: text[:1].upper() + text[1:]
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    template, style, script = (
        files(__package__).joinpath("assets", f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    groups = by_kind([*audit.dataset.findings, *audit.leaks]).values()
    refit = audit.options.refit
    page = environment.from_string(template).render(
        audit=audit,
        name=audit.place(audit.dataset.root.name),
        telling=telling,
        counted=counted,
        share=share,
        classes=sorted(audit.classes(), key=lambda row: (-row["unmatched"], -row["labels"]))[:CLASS_ROWS],
        unmatched=audit.unmatched_labels(LABEL_ROWS),
        colliding=audit.colliding_labels(LABEL_ROWS),
        findings=sorted(groups, key=lambda group: not group[0].is_fault),
        finding_rows=FINDING_ROWS,
        titles=NOTES | FAULTS,
        refitted=refit and pixels(refit.anchors.numpy()),
        data=explorer_data(audit) if audit.labels else None,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        temporary.write_bytes(page.encode(errors="backslashreplace"))
