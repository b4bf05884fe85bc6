"""Start-up and memory on data sets that do not fit in memory: 12,000 images, and with --full 120,000."""

import signal
import subprocess
import sys
import time

import psutil

from benchmarks.datasets import write_synthetic
from benchmarks.harness import Row

TRAINING_SECONDS = 15
MEMORY_CAP = 8 * 10**9  # bytes, as by `ulimit -d`; on a CPU only, since CUDA reserves more than it uses


def run(bench):
    for images in (12_000, 120_000)[: 1 + bench.full]:
        data = write_synthetic(bench.scratch / f"synthetic-{images}", images)
        command = [sys.executable, "-m", "gridsight", "train", "--data", data, "--device", bench.device]
        start = time.perf_counter()
        job = psutil.Popen(command, cwd=bench.scratch, stderr=subprocess.PIPE, text=True)
        if bench.device == "cpu":
            job.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        place = next(line for line in job.stderr if line.startswith("Images ")).removeprefix("Images ")
        next(job.stderr)  # the table's heading, which the first batch follows
        start_up = time.perf_counter() - start
        before = peak = job.memory_info().rss
        for _ in range(TRAINING_SECONDS * 20):
            time.sleep(0.05)
            peak = max(peak, job.memory_info().rss)
        job.send_signal(signal.SIGTERM)
        if "Stopped and saved" not in (log := job.communicate()[1]):
            raise RuntimeError(f"Training failed:\n{log}")
        yield Row(
            f"train, to the first batch, {images:,} images with {images * 7.5:,.0f} labels, 640 px",
            [start_up],
            note=f"{before >> 20:,} MB then, peak {peak >> 20:,} MB; images {place.rstrip()[:-1]}",
        )
