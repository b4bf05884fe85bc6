"""One of the processes that `launch` starts: `python -m gridsight.training.worker SCRATCH`."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from gridsight.errors import GridsightError, InputError
from gridsight.files import replacing
from gridsight.training.run import train


def work(scratch: Path) -> int:
    try:
        outcome = asdict(train(**json.loads((scratch / "request.json").read_text())))
    except GridsightError as error:
        outcome = {"error": str(error), "bad_input": isinstance(error, InputError)}
    if "error" in outcome or os.environ["RANK"] == "0":
        with replacing(scratch / "outcome.json") as temporary:
            temporary.write_text(json.dumps(outcome, default=str))
    return int("error" in outcome)


if __name__ == "__main__":
    sys.exit(work(Path(sys.argv[1])))
