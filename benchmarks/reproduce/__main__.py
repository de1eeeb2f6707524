"""Run every experiment, and rewrite its table and figure: ``python -m benchmarks.reproduce``."""

import time

from benchmarks.reproduce import digits, hard_logistic, hidden_variable

for experiment in (hidden_variable, hard_logistic, digits):
    start, used = time.perf_counter(), time.process_time()
    experiment.main()
    print(
        f"{experiment.__name__}: {time.perf_counter() - start:.0f} s, "
        f"{time.process_time() - used:.0f} s of processor time\n",
        flush=True,
    )
