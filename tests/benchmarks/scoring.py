"""Scoring, against plain PyTorch and against pytorch-ood."""

import shutil
import time
import timeit

import numpy as np
from PIL import Image

from store.db.reader import Store
from tests.benchmarks.measure import command, compare, device, measure, real_data

CIFAR_IMAGES, FIT_IMAGES, PHOTOS, MEMBERS = 10_000, 5000, 320, 5
PLAIN_BATCH = 128


def _same_energy(db, run, logits):
    with Store.open(db) as store:
        ours = store.scores(run, "id", "avg_energy")
    expected = -logits.double().logsumexp(-1).mean(0)
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))


def _cifar_run(folder):
    from tests import real

    images, labels = real.load(real_data(), "cifar10-test", CIFAR_IMAGES)
    np.savez(folder / "id.npz", images=images, labels=labels)
    measure(command, "register", "run", *real.register_flags(real_data()), "--db", folder / "db")
    return ["score", "run", "--id", folder / "id.npz", "--db", folder / "db"]


def _eager_loop(clock):
    import torch

    from tests import real

    images, _ = real.load(real_data(), "cifar10-test", CIFAR_IMAGES)
    torch.backends.cudnn.allow_tf32 = False
    with clock.running(), torch.no_grad():
        networks = [each.to(device()) for each in real.networks(real_data())]
        batches = real.normalised(images).split(PLAIN_BATCH)
        logits = [torch.cat([net(x.to(device())).cpu() for x in batches]) for net in networks]
    return torch.stack(logits).numpy()


def cifar(folder):
    import torch

    print(f"  4 CIFAR-10 ResNets on {CIFAR_IMAGES:,} images; ours with every score, published")
    ours, plain = measure(command, *_cifar_run(folder)), measure(_eager_loop)
    _same_energy(folder / "db", "run", torch.tensor(plain.result))
    compare(ours, plain, f"an eager loop for the logits alone, batch {PLAIN_BATCH}", 2)


def _peer_scores(clock):
    import pytorch_ood.detector  # noqa: F401
    import torch

    from tests import real

    images, _ = real.load(real_data(), "cifar10-test", CIFAR_IMAGES)
    fit_images, labels = real.load(real_data(), "cifar10-train-15k", FIT_IMAGES)
    torch.backends.cudnn.allow_tf32 = False
    with clock.running():
        members = [
            real.peer_scores(network.to(device()), images, fit_images, labels, PLAIN_BATCH)
            for network in real.networks(real_data())
        ]
    return np.mean([scores["knn"] for scores in members], 0)


def peer(folder):
    from tests import real

    print(f"  4 members, fitted on {FIT_IMAGES:,} images and scoring {CIFAR_IMAGES:,}")
    images, labels = real.load(real_data(), "cifar10-train-15k", FIT_IMAGES)
    np.savez(folder / "fit.npz", images=images, labels=labels)
    ours = measure(command, *_cifar_run(folder), "--fit", folder / "fit.npz")
    theirs = measure(_peer_scores)
    with Store.open(folder / "db") as store:
        np.testing.assert_allclose(store.scores("run", "id", "avg_knn"), theirs.result, atol=1e-4)
    compare(ours, theirs, "pytorch-ood's 15 scores on features extracted once", 2)


def random_resnet50(seed):
    import torch
    import torchvision

    torch.manual_seed(seed)
    network = torchvision.models.resnet50(num_classes=200)
    # Real BatchNorm statistics keep the activations of a random network in their usual range.
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        network(torch.randn(4, 3, 96, 96))
    return network.eval()


def _pass_for_each_member(clock, folder):
    import torch
    from torchvision import datasets, models, transforms

    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    torch.backends.cudnn.allow_tf32 = False
    logits, workers = [], 0 if device().type == "cpu" else 8
    with clock.running(), torch.no_grad():
        images = datasets.ImageFolder(folder / "photos", transforms.Compose(steps))
        for member in range(MEMBERS):
            network = models.resnet50(num_classes=200).eval().to(device())
            network.load_state_dict(torch.load(folder / f"{member}.pt"))
            loader = torch.utils.data.DataLoader(images, 32, num_workers=workers)
            logits.append(torch.cat([network(x.to(device())).cpu() for x, _ in loader]))
    return torch.stack(logits).numpy()


def resnet50(folder):
    import torch

    photos, db = sorted((real_data() / "photos").iterdir()), folder / "db"
    # The baseline ignores colour profiles, and so would give other scores.
    photos = [each for each in photos if "icc_profile" not in Image.open(each).info]
    count = PHOTOS if device().type == "cpu" else 30 * PHOTOS
    print(f"  {MEMBERS} ResNet-50s on {count:,} JPEGs; ours with every score, published")
    (folder / "photos/0").mkdir(parents=True)
    for index in range(count):
        shutil.copy(photos[index % len(photos)], folder / f"photos/0/{index:05d}.jpg")
    for member in range(MEMBERS):
        torch.save(random_resnet50(member).state_dict(), folder / f"{member}.pt")
    models = [f"--model=resnet50={folder}/{member}.pt" for member in range(MEMBERS)]
    imagenet = ["--size=224", "--resize=256", "--mean=0.485,0.456,0.406", "--std=0.229,0.224,0.225"]
    measure(command, "register", "run", *models, *imagenet, "--db", db)
    ours = measure(command, "score", "run", "--id", folder / "photos", "--db", db)
    plain = measure(_pass_for_each_member, folder)
    _same_energy(db, "run", torch.tensor(plain.result))
    compare(ours, plain, "a DataLoader and an eager pass for each member, batch 32", 2.2)


def _time_matrix_products(rates):
    """Raise each library's entry to its best float32 rate, in operations a second."""
    import torch

    for size in (1024, 2048, 4096):
        a, b = torch.randn(2, size, size, device=device())
        ways = {"torch": lambda a=a, b=b: (a @ b)[0, 0].item()}
        if device().type == "cpu":
            ways["NumPy"] = lambda a=a, b=b: a.numpy() @ b.numpy()
            if torch.backends.mkldnn.is_available():
                packed = torch.ops.mkldnn._reorder_linear_weight(b, size)
                linear = torch.ops.mkldnn._linear_pointwise
                ways["oneDNN"] = lambda a=a, w=packed, f=linear: f(a, w, None, "none", [], "")
        for name, way in ways.items():
            best = min(timeit.repeat(way, number=1, repeat=2 if size > 2048 else 4))
            rates[name] = max(rates.get(name, 0), 2 * size**3 / best)


def _forward_passes(clock, folder):
    from torch.utils.flop_counter import FlopCounterMode

    from pipeline.data.batches import in_batches
    from pipeline.data.spec import parse_source
    from pipeline.device import Compute, choose_device
    from pipeline.models.architectures import find_architecture
    from pipeline.models.engines.pytorch import fastest_torch_engine
    from pipeline.models.network import Network, NetworkSpec, probe_images
    from pipeline.models.predictors import Backbone
    from pipeline.progress import Progress
    from pipeline.runtime.prefetching import cores
    from pipeline.scoring import inference

    where, preprocess = (
        choose_device("auto", Progress()),
        find_architecture("resnet50").preprocess(),
    )
    spec = NetworkSpec.uninspected(arch="resnet50", outputs=200, preprocess=preprocess, head="fc")
    networks = [
        Network(random_resnet50(seed).requires_grad_(False), spec) for seed in range(MEMBERS)
    ]
    with FlopCounterMode(display=False) as counter:
        networks[0](probe_images(spec.preprocess, 1))
    compute = Compute(where)
    size = inference.load_size([spec.preprocess], compute)
    engines = [Backbone(spec.preprocess, fastest_torch_engine(each, compute)) for each in networks]
    predictors = [inference.BatchedPredictor(each, where, size) for each in engines]
    calls = [inference.PredictorCall(each) for each in predictors]
    np.save(folder / "x.npy", np.random.default_rng(0).integers(0, 256, (size, 256, 256, 3), "u1"))
    source = parse_source(str(folder / "x.npy")).open()
    request = inference.BatchRequest(
        source, *in_batches(0, size, size), [spec.preprocess] * MEMBERS
    )
    count, rates = 2 * max(2, min(cores(), 8)), {}
    for _ in range(2):
        _time_matrix_products(rates)
    # Five rounds in one `infer`. The first is not timed: it starts the workers and waits for their
    # first batch, and in it cuDNN searches for its fastest algorithms.
    with inference.decode_ahead([request] * count * 5, where) as batches:
        results = inference.infer(((each, calls) for each in batches), predictors, where)
        finished = [time.perf_counter() for _ in results]
    for _ in range(3):
        _time_matrix_products(rates)
    # The best of each, since a shared machine's speed drifts.
    clock.seconds = np.diff(finished[count - 1 :: count]).min()
    return counter.get_total_flops() * MEMBERS * size * count, rates


def forward(folder):
    ours = measure(_forward_passes, folder)
    operations, rates = ours.result
    rate = operations / ours.seconds
    print(f"  ours: {ours}, {rate / 1e9:,.0f} GFLOP/s over {MEMBERS} ResNet-50s")
    print("  matrix products:", ", ".join(f"{n} {r / 1e9:,.0f}" for n, r in rates.items()))
    print(f"  => {rate / max(rates.values()):.0%} of the best of them (target 80%)")
