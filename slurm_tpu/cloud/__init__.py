"""The cloud in our own types, with the Cloud TPU API behind it."""
