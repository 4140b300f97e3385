"""Entry points and admin commands: parse, wire up, print."""

import atexit
import gc

# Our imports and plans make many objects and hardly any cycles, so frequent collections are waste.
gc.set_threshold(50_000)
# So are the collections that Python makes as it exits, which frozen objects are spared.
atexit.register(gc.freeze)
