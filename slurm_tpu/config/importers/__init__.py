"""Our config from Cluster Toolkit's and slurm-gcp's.

Each reader turns one kind of file into a `Cluster`, with that source's own defaults filled in.
`translate` then writes any `Cluster` in our keys.
"""
