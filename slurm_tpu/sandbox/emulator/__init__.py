"""An emulator of the Cloud TPU API, of Compute Engine, and of other Google services that TPUs need.

It shares no table or logic with the product, so that each checks the other. The model is plain
Python on an injected clock, with no threads or protobuf:

    api         the calls, as `Api`; start here
    service     the same calls as JSON
    specs       what the API offers, and which requests it accepts
    resources   what the cloud holds, its capacity, and the timeline of events
    nodes       the lifecycles of a TPU and of a queued resource
    machines    a TPU's VMs
    faults      injected faults
    controls    what tests and the sandbox can make happen, and the logs
    compute     Compute Engine, which shares the machines and the capacity

`server.Emulator` serves the model over gRPC and REST, with a metadata server for its hosts, and
`python -m slurm_tpu.sandbox.emulator` runs that as a process. `controls.Control` works the controls
from outside. Give the emulator a `machines.Hosts` to put real machines behind its addresses.

Not emulated on the TPU API: multislice queued resources, start times in the queue, request ids,
resetting a queued resource, and listing or cancelling operations.
"""
