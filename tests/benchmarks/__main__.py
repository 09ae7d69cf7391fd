"""Every benchmark, each as a ratio from one run. Run it on an otherwise idle machine.

OOD_TEST_DATA=FOLDER python -m tests.benchmarks [NAME]...
"""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.benchmarks.measure import machine

# Each name is a function of a module here, and whether it needs the real data.
BENCHMARKS = {
    "metrics": ("reading", False),
    "startup": ("reading", False),
    "cifar": ("scoring", True),
    "resnet50": ("scoring", True),
    "forward": ("scoring", False),
    "peer": ("scoring", True),
    "engines": ("engines", True),
    "detector": ("engines", True),
    "first_verdict": ("runtime", True),
    "throughput": ("serving", True),
    "bfloat16": ("engines", True),
    "int8": ("engines", True),
    "patches": ("patches", True),
    "one_class": ("patches", True),
    "decoding": ("decoding", True),
    "adding": ("growing", False),
    "classes": ("growing", False),
    "removing": ("growing", False),
    "gpu": ("gpu", False),
    "million": ("scaling", False),
    "training": ("training", True),
    "epochs": ("training", True),
    "sampler": ("training", False),
    "laplace": ("expanding", True),
    "posterior": ("expanding", False),
    "pages": ("pages", False),
}


def main(names):
    if strangers := set(names) - set(BENCHMARKS):
        sys.exit(f"Unknown: {', '.join(strangers)}. Choose from: {', '.join(BENCHMARKS)}.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(machine(), flush=True)
    # In this order, since drawing pages replaces the __main__ that the others' processes import.
    for name in [name for name in BENCHMARKS if name in names or not names]:
        module, needs_data = BENCHMARKS[name]
        if needs_data and not os.environ.get("OOD_TEST_DATA"):
            print(f"\n{name}: skipped, since OOD_TEST_DATA does not name the real data")
            continue
        print(f"\n{name}", flush=True)
        module = import_module(f"tests.benchmarks.{module}")
        with tempfile.TemporaryDirectory() as folder:
            if name == "pages":
                sys.argv[1:] = ["--folder", folder]
                module.main()
            else:
                getattr(module, name)(Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
