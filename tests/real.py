"""The real CIFAR-10 data and checkpoints, read and scored without the project's code."""

import runpy

import numpy as np
import torch

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALISATION = ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
NETWORKS = ["resnet20", "resnet32", "resnet44", "resnet56"]


def register_flags(data, names=NETWORKS):
    folder = data / "cifar10-resnets"
    models = [f"--model={folder}/nets.py:{name}={folder}/{name}.th" for name in names]
    return [*models, "--size", 32, *NORMALISATION]


def load(data, name, count=None):
    with np.load(data / f"{name}.npz") as arrays:
        return arrays["images"][:count], arrays["labels"][:count]


def normalised(images):
    pixels = torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255
    return (pixels - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]


def networks(data, names=NETWORKS):
    code = runpy.run_path(data / "cifar10-resnets/nets.py")
    for name in names:
        saved = torch.load(data / f"cifar10-resnets/{name}.th", "cpu")
        weights = saved.get("state_dict", saved)
        network = code[name]().eval().requires_grad_(False)
        network.load_state_dict({n.removeprefix("module."): v for n, v in weights.items()})
        yield network


def _outputs(network, images, batch_size):
    features, where = [], network.linear.weight.device
    with network.linear.register_forward_pre_hook(lambda _, given: features.append(given[0])):
        logits = [network(x.to(where)) for x in normalised(images).split(batch_size)]
    return torch.cat(logits), torch.cat(features)


@torch.no_grad()
def peer_scores(network, images, fit_images, fit_labels, batch_size=64):
    """pytorch-ood's scores at our default settings, from features that are extracted once."""
    from pytorch_ood import detector

    z, h = _outputs(network, images, batch_size)
    _, train = _outputs(network, fit_images, batch_size)
    head, labels = network.linear, torch.tensor(fit_labels).long()
    found = {
        "msp": detector.MaxSoftmax(None).predict_logits(z.double()),
        "entropy": detector.Entropy(None).predict_logits(z),
        "energy": detector.EnergyBased(None).predict_logits(z),
        "max_logit": detector.MaxLogit(None).predict_logits(z),
        "gen": detector.GEN(None, 0.1, 100).predict_logits(z),
        "knn": detector.KNN(None, 50).fit_features(train.cpu(), labels).predict_features(h),
    }
    unit = torch.nn.functional.normalize
    for name, kind in {"mahalanobis": detector.Mahalanobis, "rmds": detector.RMD}.items():
        found[name] = kind(None).fit_features(train, labels).predict_features(h)
        found[f"{name}_norm"] = (
            kind(None).fit_features(unit(train), labels).predict_features(unit(h))
        )
    fitted = {
        "vim": detector.ViM(None, 32, head.weight, head.bias),
        "fdbd": detector.fDBD(None, head),
        "nci": detector.NCI(None, head, 1e-4),
    }
    found |= {n: each.fit_features(train, labels).predict_features(h) for n, each in fitted.items()}
    react = detector.ReAct(None, head, percentile=0.9).fit_feature_maps(train.cpu(), labels)
    scale = detector.SCALE(None, lambda maps: head(maps.flatten(1)), 0.85)
    found["react"] = react.predict_feature_maps(h)
    found["scale"] = scale.predict_feature_maps(h[:, :, None, None])
    return {name: values.cpu().numpy() for name, values in found.items()}
