"""Training a run's members.

A training method is an objective plus an optimiser or sampler, and all methods share one loop. A
chain is one network's pass through that loop. It gives one member under SGD, and several under a
sampler.

- `job`: the entry point, `train_run`, which trains the members that a run lacks and stores them.
- `loop`: the training loop.
- `objectives`: the losses.
- `optimisers`: SGD, AdamW, the SGHMC sampler, and their schedule.
- `hyperparameters`, `settings`: what the user can set, and each method's defaults.
- `plan`: the settings resolved against the data and the network.
- `data`, `loaders`: opening the images; decoding and hashing them.
- `batches`, `augmentation`: shuffled batches on the device, and their random changes.
- `seen`: recording the training images, and keeping them out of validation.
- `transfer`, `frozen`: starting from trained weights, and fitting linear heads on them.
- `checkpoints`, `resume`: a chain's files, and matching a request with an existing run.
"""

__all__: list[str] = []
