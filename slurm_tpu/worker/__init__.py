"""The agent that runs on each TPU host. It uses only the standard library of Python 3.8.

The startup script carries this package and runs `agent.main`. The shell scripts in `inside/` run in
the slurmd container, because the container's image need not have Python.
"""
