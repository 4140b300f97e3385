"""Failures that reach a person as one message, never as a traceback."""


class Error(Exception):
    """Something failed. The message gives the cause and, where there is one, the next step."""

    exit_status = 1


class UsageError(Error):
    """The command line or an input file is wrong."""

    exit_status = 2
