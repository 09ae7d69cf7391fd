"""anomalib's PatchCore on the splits of `one_class.py`: `python patchcore.py RATIO SPLIT.json...`.

Run it in an environment with anomalib. RATIO is the coreset's share of the patches; all else is
anomalib's default. The first split runs on anomalib's code alone, and is timed. The others reuse
the backbone's features, and select the same greedy coreset by a faster route.
"""

import json
import sys
import time
from pathlib import Path

import torch
from anomalib.models import Patchcore
from anomalib.models.components import KCenterGreedy
from PIL import Image
from sklearn.metrics import roc_auc_score
from torchvision.transforms.v2.functional import pil_to_tensor


def lazy_greedy(self):
    """Exact k-centre greedy, which updates all distances only when a stale one could win."""
    self.model.fit(self.embedding)
    points = self.model.transform(self.embedding)
    chosen = [int(torch.randint(len(points), ()))]
    nearest = torch.cdist(points, points[chosen])[:, 0]
    while len(chosen) < self.coreset_size:
        fresh, rows = nearest.topk(2048)
        bound, between, new = float(fresh[-1]), torch.cdist(points[rows], points[rows]), []
        while fresh.max() >= bound and len(chosen) + len(new) < self.coreset_size:
            new.append(int(rows[place := fresh.argmax()]))
            fresh = fresh.minimum(between[place])
        pieces = [torch.cdist(each, points[new]).amin(1) for each in points.split(8192)]
        nearest, chosen = nearest.minimum(torch.cat(pieces)), chosen + new
    return chosen


def main(ratio, splits):
    patchcore, known = Patchcore(), {}
    model, transform = patchcore.model, patchcore.pre_processor.transform
    extract = model.feature_extractor.forward

    def run(path):
        image = transform(pil_to_tensor(Image.open(path).convert("RGB"))[None] / 255)
        if path not in known:
            known[path] = extract(image)
        model.feature_extractor.forward = lambda _: known[path]
        return model(image)

    for path in splits:
        split, started = json.loads(path.read_text()), time.process_time()
        torch.manual_seed(0)
        model.train().feature_extractor.eval()
        for each in split["fit"]:
            run(each)
        model.subsample_embedding(ratio)
        model.eval()
        fitted, tested = time.process_time(), split["normal"] + split["defective"]
        scores = [float(run(each).pred_score) for each in tested]
        truth = [False] * len(split["normal"]) + [True] * len(split["defective"])
        print(f"{path.stem}: AUROC {100 * roc_auc_score(truth, scores):.1f}", flush=True)
        if path is splits[0]:
            each = (time.process_time() - fitted) / len(tested)
            print(f"  CPU seconds: {fitted - started:.0f} to fit, {each:.3f} an image", flush=True)
            KCenterGreedy.select_coreset_idxs = lazy_greedy


if __name__ == "__main__":
    with torch.no_grad():
        main(float(sys.argv[1]), [Path(each) for each in sys.argv[2:]])
