# yaml-language-server: $schema=slurm-tpu.schema.json
#
# Copy this beside slurm.conf and edit it. docs/config.md lists every key.
# After each change, run `slurm-tpu check`, then `slurm-tpu render`.

cluster_name: lab # nodes are named CLUSTER-NODESET-INDEX
project_id: my-project

# The opt-in: nothing is created, and nothing billed, until this is true.
tpu: false

timeouts:
  suspend_time: 5m # how long a slice idles, on the bill, before it is released
  resume_timeout: 20m

# What jobs share with the rest of the cluster. A batch job's output must go to one of these.
network_storage:
  - {server_ip: 10.0.0.2, remote_mount: /home, local_mount: /home, fs_type: nfs}

# Hosts, and so jobs, act as the service account slurm-worker@PROJECT, which must exist.
nodesets:
  # Single hosts for development. An idle one is stopped, and keeps its disk and image.
  - nodeset_name: dev
    zone: us-east5-b
    node_type: v6e-4
    node_count_dynamic_max: 2
    docker_image: &worker us-docker.pkg.dev/my-project/slurm/worker:1
    egress: private_google_access # which the subnetwork must have, as hosts get no public address

  # Four slices of four hosts for training, on the cheapest capacity that has room.
  - nodeset_name: pod
    zone: us-east5-b
    node_type: v6e-16
    node_count_dynamic_max: 16 # hosts, not slices
    docker_image: *worker
    egress: private_google_access
    preemption_signal: USR1
    capacity:
      - {kind: reservation, reservation: projects/owner/reservations/big, max_slices: 2}
      - {kind: spot, zones: [us-east5-b, us-east5-a]}
      - {kind: on_demand, max_slices: 1}

  # An inference server that owns the TPU. Jobs on this partition are its clients.
  - nodeset_name: serve
    zone: us-east5-b
    node_type: v6e-8
    node_count_dynamic_max: 1
    docker_image: *worker
    egress: nat # the service's image is on Docker Hub
    services:
      - name: vllm
        image: vllm/vllm-tpu
        command: [vllm, serve, Qwen/Qwen3-8B]
        tpu: true
        readiness: {http: "http://localhost:8000/health"}
