"""Entry points and admin commands: parse, wire up, print."""

import gc

# Our imports and plans make many objects and hardly any cycles, so frequent collections are waste.
gc.set_threshold(50_000)
