"""Running two models on the same inputs, judging how they differ, and finding where that starts.

`check`, `bench`, verification and `--float16` all ask `judge.py`, and differ only in their `Policy`. Every allowance
comes from `Evidence`, which sees only the reference, so a wrong model cannot widen its own limit. `check` keeps only
sums, and its verdicts come last, so the order of the files cannot matter.
"""
