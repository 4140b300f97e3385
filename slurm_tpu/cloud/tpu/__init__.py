"""The Cloud TPU API: its client, and the backend that shows its resources as slices."""
