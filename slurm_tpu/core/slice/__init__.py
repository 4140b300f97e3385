"""One slice's state machine. `machine.decide` takes its next step."""
