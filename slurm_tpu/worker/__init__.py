"""What runs on a TPU VM. Standard library only, Python 3.8."""
