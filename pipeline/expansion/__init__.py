"""Making an ensemble from one network, by MC dropout, a Laplace posterior or test-time views."""

__all__: list[str] = []
