"""What runs on a TPU VM. Standard library only, Python 3.8.

The startup script carries this package and runs `agent.main`. The shell scripts in `inside/` run
in the slurmd container, whose image need not have Python.
"""
