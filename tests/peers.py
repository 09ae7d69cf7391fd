"""The opt-in scores without the project's code: from pytorch-ood, or from their paper."""

import numpy as np
import torch
from scipy import special, stats


def outputs(network, head, images):
    """Logits and features."""
    features = []
    with head.register_forward_pre_hook(lambda _, given: features.append(given[0])):
        return network(images), features[0]


def activation_shifts(network, head, images):
    """Q′ of AdaSCALE (Regmi, 2025), with the features."""
    x = images.clone().requires_grad_()
    with torch.enable_grad():
        logits, features = outputs(network, head, x)
        logits.max(1).values.sum().backward()
    nudged = images.flatten(1).numpy().copy()
    for row, gradient in zip(nudged, x.grad.flatten(1).numpy(), strict=True):
        trivial = np.abs(gradient).argsort()[: int(0.05 * len(row))]
        row[trivial] += 0.5 * np.sign(gradient[trivial])
    after = outputs(network, head, torch.tensor(nudged).view(images.shape))[1].double().numpy()
    before, shifts = features.detach().double().numpy(), []
    for a, perturbed in zip(before, after, strict=True):
        k1, k2 = (np.argsort(-a)[: max(1, int(share * len(a)))] for share in (0.01, 0.05))
        shifts.append(10 * np.abs(perturbed - a)[k1].sum() + perturbed[k2].clip(0).sum())
    return np.array(shifts), before


def adascale(network, head, images, fit_images, low=75, high=85):
    shifts, features = activation_shifts(network, head, images)
    usual = stats.ecdf(activation_shifts(network, head, fit_images)[0]).cdf
    weight, bias = head.weight.double().numpy(), head.bias.double().numpy()
    values = []
    for a, percentile in zip(
        features, low + (1 - usual.evaluate(shifts)) * (high - low), strict=True
    ):
        top = np.sort(a)[min(round(len(a) * percentile / 100), len(a) - 1) :]
        values.append(-special.logsumexp(weight @ (a * np.exp(a.sum() / top.sum())) + bias))
    return np.array(values)


@torch.no_grad()
def optional_scores(network, head, images, fit_images, fit_labels, std):
    """Each at our default settings, on network inputs. pytorch-ood lacks only AdaSCALE."""
    from pytorch_ood import detector

    z, h = outputs(network, head, images)
    fit_z, fit_h = outputs(network, head, fit_images)
    labels = torch.tensor(fit_labels).long()
    fitted = {
        "dice": detector.DICE(None, head.weight, head.bias, 0.9),
        "she": detector.SHE(None, head),
        "nnguide": detector.NNGuide(None, head),
    }
    found = {n: each.fit_features(fit_h, labels).predict_features(h) for n, each in fitted.items()}
    ash = detector.ASH(None, lambda maps: head(maps.flatten(1)))
    found["ash"] = ash.predict_feature_maps(h[:, :, None, None])
    found["kl_matching"] = (
        detector.KLMatching(None).fit_logits(fit_z.double()).predict_logits(z.double())
    )
    # Of the head alone, since the layers below have no part in the gradient of its weights.
    found["gradnorm"] = detector.GradNorm(head, lambda name: name == "weight").predict(h)
    odin = detector.ODIN(lambda x: network(x).double(), norm_std=list(std))
    found["odin"] = 1 + odin.predict(images)
    found = {name: values.double().numpy() for name, values in found.items()}
    return found | {"adascale": adascale(network, head, images, fit_images)}
