"""An emulator of Compute Engine, as far as TPUs need it.

    service     the REST calls, as `answer`, with listings and field masks; start here
    model       the changes that calls make, and each resource's JSON
    slices      the lifecycles of a single VM and of an instance group
    specs       which requests are accepted, and the errors for the rest

Not emulated: regional and non-bulk groups, named instances in a group, resizing, batches, and any
machine without a TPU.
"""
