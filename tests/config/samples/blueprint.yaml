blueprint_name: research
vars:
  project_id: my-project
  deployment_name: 2-Research_Lab-East
  region: us-central2
  zone: $(vars.region)-b
  pod:
    hosts: 8
deployment_groups:
- group: primary
  modules:
  - id: net
    source: modules/network/vpc
    settings:
      network_name: lab-net
      subnetwork_name: lab-tpus
  - id: homes
    source: modules/file-system/filestore
    use: [net]
    settings:
      local_mount: /home
  - id: datasets
    source: modules/file-system/pre-existing-network-storage
    settings:
      remote_mount: lab-datasets
      local_mount: /data
      fs_type: gcsfuse
  - id: small_tpu_nodeset_one
    source: community/modules/compute/schedmd-slurm-gcp-v6-nodeset-tpu
    use: [net]
    settings:
      node_type: v4-8
      node_count_static: 1
      disable_public_ips: false
      service_account_email: $(account.service_account_email)
  - id: big
    source: github.com/example/toolkit//community/modules/compute/schedmd-slurm-gcp-v6-nodeset-tpu?ref=v1
    use: [net]
    settings:
      name: pod
      accelerator_config: {version: V4, topology: 2x2x4}
      tf_version: 2.10
      node_count_dynamic_max: $(vars.pod.hosts)
      preemptible: true
  - id: training
    source: community/modules/compute/schedmd-slurm-gcp-v6-partition
    use: [big]
    settings:
      partition_name: train
      is_default: true
      resume_timeout: 900
      partition_conf: {MaxTime: "12:00:00", SuspendTime: 60, MinNodes: 2}
  - id: login
    source: community/modules/scheduler/schedmd-slurm-gcp-v6-login
  - id: controller
    source: community/modules/scheduler/schedmd-slurm-gcp-v6-controller
    use: [net, training, homes, datasets]
