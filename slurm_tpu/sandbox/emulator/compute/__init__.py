"""Compute Engine, as far as TPUs need it.

    service     the REST calls, as `answer`; start here
    slices      the lifecycle of a lone VM, and of a group;  shared: of templates and policies
    specs       what a caller may ask for;  wire: the replies;  queries: their masks and filters

Not emulated: regional and non-bulk groups, named instances in a group, resizing, batches, and any
machine without a TPU.
"""
