"""Write related-2.tar.xz: a store of format 2 with groups, repeats and leaked training images.

It was run once, in an empty folder, with the release of format 2 on the import path.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np

from pipeline import Project
from tests import samples

Path("kept").mkdir()
project, network = Project("kept/ood.duckdb"), samples.tiny_network(0)
train, held = samples.make_images(30, 0, size=8)[0], samples.make_images(40, 1, size=8)[0]
names = [f"scans/{n}.png" for n in range(40)]
samples.write_folder(Path(), held, names)
rows = [f"{name},p{n // 2}" for n, name in enumerate(names)]
Path("visits.csv").write_text("\n".join(["path,Patient ID", *rows]))
frames = samples.write_folder(
    Path("clips"), held, [f"cam{n // 4}/frame_{n}.png" for n in range(40)]
)
for name, calibration in {
    "patients": "visits.csv",
    "frames": frames,
    "repeats": held[:20].repeat(2, 0),
    "leaky": np.concatenate([train[:3], held]),
}.items():
    run = project.register(name, network, size=8, mean=0.5, std=0.25)
    run.score(calibration=calibration, fit=train if name == "leaky" else None, ignore_labels=True)
    run.calibrate("avg_energy", false_alarm=0.3)
shutil.rmtree("kept/ood.duckdb.files/locks")
with tarfile.open("related-2.tar.xz", "w:xz") as archive:
    archive.add("kept", ".")
