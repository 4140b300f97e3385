blueprint_name: ironwood
vars:
  project_id: my-project
  deployment_name: lab
  region: us-central1
  zone: us-central1-c
  labels: {team: vision}
  tpu_machine: tpu7x-standard-4t
  disk_type: hyperdisk-balanced
deployment_groups:
- group: primary
  modules:
  - id: net
    source: modules/network/pre-existing-vpc
    settings: {network_name: lab-net, subnetwork_name: lab-tpus}
  - id: cpus
    source: community/modules/compute/schedmd-slurm-gcp-v6-nodeset
    use: [net]
    settings: {machine_type: n2-standard-8}
  - id: big_pod
    source: community/modules/compute/schedmd-slurm-gcp-v6-nodeset
    use: [net]
    settings:
      machine_type: $(vars.tpu_machine)
      accelerator_topology: 2x2x4
      node_count_static: 4
      node_count_dynamic_max: 8
      reservation_name: projects/owner/reservations/big/reservationBlocks/b-1
      instance_image: {project: images, family: with-slurm}
      disk_size_gb: 250
      labels: {stage: train}
      tags: [fast]
      metadata: {owner: ada}
      service_account_email: tpus@my-project.iam.gserviceaccount.com
      enable_public_ips: true
      bandwidth_tier: gvnic_enabled
  - id: training
    source: community/modules/compute/schedmd-slurm-gcp-v6-partition
    use: [big_pod, cpus]
    settings: {partition_name: train, is_default: true, suspend_timeout: 600, resume_timeout: 300}
  - id: controller
    source: community/modules/scheduler/schedmd-slurm-gcp-v6-controller
    use: [net, training]
