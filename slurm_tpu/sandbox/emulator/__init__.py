"""An emulator of the Cloud TPU API, of Compute Engine, and of other Google services that TPUs need.

The model is plain Python on an injected clock, with no threads, protobuf or I/O:

    api         the calls, as `Api`; start here
    controls    faults and events that no API call can cause, and the logs
    nodes       a TPU's lifecycle;  queues: a queued resource's;  machines: its VMs
    compute     Compute Engine, which shares the machines and the capacity
    capacity    quotas, stock and reservations

`server.Emulator` serves it over gRPC and REST, with a metadata server for its hosts, and
`python -m slurm_tpu.sandbox.emulator` runs that as a process. `client.Control` works the controls
from outside. Give it a `hosts.Hosts` to put real machines behind the addresses.

Not emulated on the TPU API: multislice queued resources, start times in the queue, request ids,
resetting a queued resource, and listing or cancelling operations.
"""
