"""One process of a sweep: `python sweep_process.py OPTIONS_AS_JSON`. It pickles a report."""

import json
import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import numpy as np

import losscast as lc

# 21 points, which neither two nor four divides. The last lr diverges.
GRID = {"alpha": [0.6, 0.9, 1.3], "lr": [*np.geomspace(0.01, 0.3, 6), 3.0]}


def predict_curve(alpha, lr):
    problem = lc.LeastSquares(lc.power_law(alpha, 0.7, dim=800), width=200)
    return lc.predict(problem, lc.SGD(lr), [0, 1, 30, 1e4])


def main(out, devices=1, port=None, rank=0, kill_at_write=None, **options):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", devices)
    if port is not None:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=rank,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    from losscast.sweeps.devices import BatchRunner

    report, submit = {"points": [], "devices": 0, "writes": 0}, BatchRunner.submit

    def record_and_submit(self, pool, points):
        report["points"] += points.tolist()
        report["devices"] = self._mesh.size
        Path(out).write_bytes(pickle.dumps(report))
        return submit(self, pool, points)

    def kill_during_write(event, arguments):
        # A chunk's file is about to be renamed into place.
        if event == "os.rename" and f"test_loss{os.sep}c" in str(arguments[1]):
            report["writes"] += 1
            if report["writes"] == kill_at_write:
                os.kill(os.getpid(), signal.SIGKILL)

    BatchRunner.submit = record_and_submit
    sys.addaudithook(kill_during_write)
    report["dataset"] = lc.sweep(predict_curve, GRID, **options)
    Path(out).write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
