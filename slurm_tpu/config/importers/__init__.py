"""Converts the files of Cluster Toolkit and slurm-gcp into our config.

`read_cluster` turns each kind of file into an `ImportedCluster`, with that source's own defaults
filled in. `translate` then writes that cluster in our keys.
"""
