"""Laplace members, against the one network that they are drawn from. In CPU seconds."""

import time
import warnings

import numpy as np
import torch

from pipeline import Project
from pipeline.expansion.laplace import LastLayer, Posterior
from tests import real
from tests.benchmarks.measure import real_data

NETWORK, IMAGES, FIT_IMAGES, MEMBERS = "resnet56", 3000, 1000, 8


def _cpu_seconds(work, *arguments, **keywords):
    started = time.process_time()
    work(*arguments, **keywords)
    return time.process_time() - started


def laplace(folder):
    warnings.simplefilter("ignore")
    data = real_data()
    model = f"{data}/cifar10-resnets/nets.py:{NETWORK}={data}/cifar10-resnets/{NETWORK}.th"
    test, fit = f"{data}/cifar10-test.npz", f"{data}/cifar10-train-15k.npz::rows=0-{FIT_IMAGES}"
    one = Project(folder / "db", quiet=True).register(
        "one", model, size=32, mean=real.MEAN, std=real.STD
    )
    # Both have seen the fit data before the clock starts, and the libraries are loaded.
    one.score(id=f"{test}::rows=0-16", fit=fit)
    drawn = one.expand("drawn", by="laplace", members=MEMBERS).score(id=f"{test}::rows=0-16")
    shift = {"more": f"{test}::rows=1000-{1000 + IMAGES}"}
    single, several = (_cpu_seconds(run.score, shift=shift) for run in (one, drawn))
    print(f"  {NETWORK} on {IMAGES:,} images, with every default score, published")
    print(f"  one network: {single:.1f} s\n  {MEMBERS} Laplace members: {several:.1f} s")
    print(f"  => {several / single:.2f} times as long (target at most 1.3)")


def posterior(_folder):
    classes, width, shards = 1000, 2048, 4
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(classes, width, generator=generator, dtype=torch.float64) / 16
    layer = LastLayer(weight, weight[:, 0], torch.eye(classes, dtype=torch.float64))
    features = torch.randn(shards, 1024, width, generator=generator).relu()
    started = time.process_time()
    fitted = Posterior(layer, features)
    print(f"  {classes:,} classes by {width:,} features, {shards * 1024:,} made-up images")
    print(f"  fitting: {time.process_time() - started:.1f} s")
    print(f"  a draw: {_cpu_seconds(fitted.sample, np.random.default_rng(0)):.1f} s")
