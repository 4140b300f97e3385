"""The Cloud TPU API emulator and the one-machine cluster."""
