"""How long a large CSV file takes to read and to prepare for a model.

python benchmarks/reading.py --rows 10000000
"""

import resource
import tempfile
import time
from pathlib import Path

import cyclopts
import duckdb
import jax

import copulahmm_jax as ch

# Ten visits a subject in no order, with text ids, dates, blanks and a yes/no column.
VISITS = """
    SELECT printf('P%07d', i // 10) AS patient,
        strftime(DATE '2015-01-01' + (40 * (i % 10) + hash(i) % 40)::INT, '%d/%m/%Y') AS date,
        IF(i % 10 = 0, NULL, round(0.001 - 40 * ln(1 - random()), 4)) AS gap,
        round(0.001 - 6 * ln(1 - random()), 4) AS stay,
        IF(random() < 0.2, 'yes', 'no') AS icu
    FROM range({rows}) AS t(i) ORDER BY hash(i + 1)
"""


def main(rows: int = 1_000_000) -> None:
    block = ch.Joint({"gap": ch.Exponential(), "stay": ch.Gamma()}, ch.GaussianCopula())
    model = ch.HMM(ch.Gated("icu", {0: block, 1: block}), 4)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "visits.csv"
        with duckdb.connect() as database:
            database.sql(VISITS.format(rows=rows)).write_csv(str(path))
        print(f"{rows:,} rows, {path.stat().st_size / 1e6:,.0f} MB")
        with duckdb.connect() as database:
            start = time.process_time()
            database.read_csv(str(path)).fetchnumpy()
            print(f"DuckDB alone takes {time.process_time() - start:.1f} s of CPU")
        marks = [(time.perf_counter(), time.process_time())]
        panel = ch.read_panel(path, id="patient", time="date")
        marks.append((time.perf_counter(), time.process_time()))
        jax.block_until_ready(ch.prepare(model, panel))
        marks.append((time.perf_counter(), time.process_time()))
    for name, first, last in [("read_panel", 0, 1), ("prepare", 1, 2), ("both", 0, 2)]:
        wall, cpu = (
            after - before for before, after in zip(marks[first], marks[last], strict=True)
        )
        print(f"{name:10} {wall:6.1f} s, {cpu:6.1f} s of CPU")
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB")


if __name__ == "__main__":
    cyclopts.run(main)
