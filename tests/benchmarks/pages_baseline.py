"""What each dashboard page shows, recomputed with pandas and scikit-learn. It draws nothing."""

import itertools

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.neighbors import KernelDensity


def load(connection, run, scores=None):
    """A run's scores as a long table: all of them, or only those named."""
    query = "SELECT dataset, score, member, sample, value FROM scores WHERE run = ?"
    if scores is not None:
        query += f" AND score IN ({', '.join('?' * len(scores))})"
    return connection.execute(query, [run, *(scores or ())]).df()


def _of(frame, score):
    return dict(iter(frame[frame.score == score].groupby("dataset", sort=False)))


def _pair(inliers, outliers):
    return np.repeat([0, 1], [len(inliers), len(outliers)]), np.concatenate([inliers, outliers])


def _metrics(truth, values):
    false, true, _ = metrics.roc_curve(truth, values, drop_intermediate=False)
    return (
        metrics.auc(false, true),
        false[true.searchsorted(0.95)],
        1 - true[false.searchsorted(0.05, "right") - 1],
        metrics.average_precision_score(truth, values),
        metrics.average_precision_score(1 - truth, -values),
    )


def overview(frame, *_):
    rows = []
    for (score, _), series in frame.groupby(["score", "member"], dropna=False):
        sets = {name: part.value for name, part in series.groupby("dataset")}
        inliers = sets.pop("id")
        rows += [(score, name, *_metrics(*_pair(inliers, each))) for name, each in sets.items()]
    return pd.DataFrame(rows).groupby([0, 1]).agg(["mean", "std"])


def curves(frame, scores, *_):
    found = []
    for score in scores:
        sets = _of(frame, score)
        inliers = dict(list(sets.pop("id").groupby("member", dropna=False).value))
        for part in list(sets.values())[:3]:
            for mine, (member, values) in zip(
                inliers.values(), part.groupby("member", dropna=False).value, strict=True
            ):
                measure = _metrics if pd.isna(member) else metrics.roc_curve
                found.append(measure(*_pair(mine, values)))
    return found


def histograms(frame, scores, *_):
    shown = [part.value for part in list(_of(frame, scores[0]).values())[:4]]
    edges = np.histogram_bin_edges(np.concatenate(shown), 80)
    return [np.histogram(values, edges) for values in shown]


def figure_2(frame, scores, *_):
    xs, ys = (_of(frame, score) for score in scores)
    found = []
    for name in list(xs)[:4]:
        points = np.column_stack([xs[name].value, ys[name].value])
        found.append(np.histogram2d(*points.T, (10, 20)))
        points /= points.std(0)
        axes = np.linspace(points.min(0), points.max(0), 56).T
        grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
        found.append(KernelDensity(bandwidth="scott", rtol=1e-2).fit(points).score_samples(grid))
    return found


def _wide(part):
    return part.pivot(index="sample", columns="member", values="value").to_numpy()


def sizes(frame, scores, *_):
    """Only averaged scores: the others would need the logits too, and so take longer still."""
    rows = []
    for score in scores:
        sets = {name: _wide(part) for name, part in _of(frame, score).items()}
        inliers = sets.pop("id")
        members = range(inliers.shape[1])
        for subset in (list(s) for n in members for s in itertools.combinations(members, n + 1)):
            pairs = (_pair(inliers[:, subset].mean(1), v[:, subset].mean(1)) for v in sets.values())
            rows.append((score, len(subset), np.mean([metrics.roc_auc_score(*p) for p in pairs])))
    return pd.DataFrame(rows).groupby([0, 1]).agg(["mean", "min", "max"])


def why(frame, scores, *_):
    inliers, outliers = map(_wide, list(_of(frame, scores[0]).values())[:2])
    cut = np.quantile(inliers, 0.95, axis=0, method="inverted_cdf")
    found = [
        metrics.pairwise_distances(wrong.T, metric="jaccard")
        for wrong in (inliers > cut, outliers <= cut)
    ]
    truth, values = _pair(inliers, outliers)
    chance = 0.01 + 0.98 * (values - values.min()) / np.ptp(values)
    return found, [metrics.log_loss(truth, each) for each in (*chance.T, chance.mean(1))]


def _labelled(connection, run):
    return connection.execute(
        "SELECT sample, label, prediction FROM samples JOIN predictions "
        "USING (run, dataset, sample) WHERE run = ? AND dataset = 'id' AND member IS NULL",
        [run],
    ).df()


def threshold(frame, scores, connection, run):
    part = frame[frame.score == scores[0]]
    inliers = part[part.dataset == "id"].merge(_labelled(connection, run)).sort_values("value")
    cut = inliers.value.quantile(0.95, interpolation="higher")
    accepted = inliers[inliers.value <= cut]
    return (
        metrics.confusion_matrix(part.dataset != "id", part.value > cut),
        (part.value > cut).groupby(part.dataset).agg(["sum", "mean"]),
        (inliers.value > cut).groupby(inliers.label).agg(["sum", "mean"]),
        metrics.accuracy_score(accepted.label, accepted.prediction),
        (inliers.label != inliers.prediction).expanding().mean(),
        metrics.roc_curve(part.dataset != "id", part.value),
        [np.histogram(values, 60) for _, values in part.groupby("dataset").value],
    )


def samples(frame, scores, connection, run):
    part = frame[frame.score == scores[0]]
    inliers = part[part.dataset == "id"]
    flagged = inliers[inliers.value > inliers.value.quantile(0.95, interpolation="higher")]
    return flagged.nlargest(20, "value").merge(_labelled(connection, run))


def sql(frame, scores, *_):
    return frame[frame.score == scores[0]].groupby("dataset").value.quantile([0.05, 0.5, 0.95])
