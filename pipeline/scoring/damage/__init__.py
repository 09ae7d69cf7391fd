"""Missing or damaged files of a run.

A reading command names the remedy (`remedies`). A writing one repairs and tries again (`retry`):
it rebuilds outputs (`repair`) and training digests (`digests`), and keeps thresholds (`rebuilt`).
"""
