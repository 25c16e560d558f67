"""The CPU time and size of a report, for so many patients: python benchmarks/report.py 2000"""

import sys
import tempfile
import time
from pathlib import Path

import copulahmm_jax as ch

truth = ch.datasets.heart_failure_model()
data = ch.Panel.from_frame(ch.simulate(truth, [30] * int(sys.argv[1])), id="id")
fit = ch.fit(truth, data)
print(f"{data.n_rows:,} rows, {fit.n_parameters} parameters")
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "report.html")
    for name in ("first", "again"):
        start = time.process_time()
        ch.report(fit, path)
        seconds, size = time.process_time() - start, path.stat().st_size
        print(f"{name}: {seconds:.1f} CPU seconds, {size / 1e6:.1f} MB")
