"""`--device 0,1`: starting torchrun for the user."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from gridsight.errors import GridsightError, InputError
from gridsight.training.run_folder import TrainResult
from gridsight.training.signals import deferred_signals, leave


def launch(arguments: dict[str, Any], processes: int) -> TrainResult:
    """Call `train(**arguments)` in so many processes on this machine."""
    with tempfile.TemporaryDirectory() as scratch, deferred_signals() as stop:
        request, outcome = Path(scratch, "request.json"), Path(scratch, "outcome.json")
        request.write_text(json.dumps(arguments))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        job = subprocess.Popen(
            [*torchrun, f"--nproc-per-node={processes}", "-m", "gridsight.training.worker", scratch]
        )
        told = False
        while job.poll() is None:
            if stop.number and not told:
                told = True
                job.send_signal(signal.SIGTERM)
            time.sleep(0.1)
        if stop.number:
            leave(stop.number)
        if not outcome.exists():
            raise GridsightError("A training process failed; its error is above.")
        result = json.loads(outcome.read_text())
    if "error" in result:
        raise (InputError if result["bad_input"] else GridsightError)(result["error"])
    return TrainResult(Path(result["folder"]), result["best_epoch"], result["history"])
