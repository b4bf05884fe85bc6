"""Start-up and memory on data sets that do not fit in memory: 12,000 images, and with --full 120,000."""

import signal
import subprocess
import sys
import time

import psutil

from benchmarks.datasets import write_synthetic
from benchmarks.harness import Row

TRAINING_SECONDS = 15


def run(bench):
    for images in (12_000, 120_000)[: 1 + bench.full]:
        data = write_synthetic(bench.scratch / f"synthetic-{images}", images)
        command = [
            sys.executable,
            "-m",
            "gridsight",
            "train",
            "--data",
            data,
            "--device",
            bench.device,
            "--cache",
            "disk",
        ]
        start = time.perf_counter()
        job = subprocess.Popen(command, cwd=bench.scratch, stderr=subprocess.PIPE, text=True)
        if not any(line.split()[:1] == ["epoch"] for line in job.stderr):
            raise RuntimeError(f"{command} did not start training")
        start_up, process = time.perf_counter() - start, psutil.Process(job.pid)
        before = peak = process.memory_info().rss
        for _ in range(TRAINING_SECONDS * 20):
            time.sleep(0.05)
            peak = max(peak, process.memory_info().rss)
        job.send_signal(signal.SIGTERM)
        job.communicate()
        note = f"{before >> 20:,} MB then; peak {peak >> 20:,} MB while training at 640 px, batch 16"
        yield Row(
            f"train, to the first batch, {images:,} streamed images with {images * 7.5:,.0f} labels",
            [start_up],
            note=note,
        )
