"project": "my-project"
"slurm_cluster_name": "lab"
"slurm_control_host": "head"
"slurm_control_host_port": "6820-6830"
"slurm_bin_dir": null
"bucket_path": "gs://lab-files"
"cloudsql_secret": "not-to-be-shown"
"disable_default_mounts": true
"network_storage":
- "server_ip": "10.0.0.2"
  "remote_mount": "/homes"
  "local_mount": "/home"
  "fs_type": "nfs"
  "mount_options": ""
"nodeset_tpu":
  "v4x8":
    "nodeset_name": "v4x8"
    "accelerator_config": {"topology": "", "version": ""}
    "node_type": "v4-8"
    "zone": "us-central2-b"
    "tf_version": "2.14.0"
    "docker_image": "us-docker.pkg.dev/my-project/slurm/worker:1"
    "network": ""
    "subnetwork": "tpus"
    "node_conf": {"CPUs": 240, "RealMemory": 400000}
    "node_count_static": 1
    "node_count_dynamic_max": 2
    "preemptible": true
    "preserve_tpu": false
    "reserved": "false"
    "service_account": {"email": null, "scopes": []}
"partitions":
  "tpu":
    "partition_nodeset_tpu": ["v4x8"]
    "partition_conf": {"ResumeTimeout": 700}
