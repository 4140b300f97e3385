project_id         = "my-project"
slurm_cluster_name = "lab"
region             = "us-central1"

# One machine to develop on, and a pod.
nodeset_tpu = [
  {
    nodeset_name = "dev"
    node_type    = "v2-8"
    zone         = "us-central1-b"
    tf_version   = "2.10"
    docker_image = ""
    data_disks   = ["scratch"]
  },
  {
    nodeset_name           = "pod"
    node_type              = null
    accelerator_config     = { version = "V3", topology = "4x4" }
    zone                   = "us-central1-a"
    tf_version             = "2.14.0"
    node_count_dynamic_max = 8
    preserve_tpu           = false
    reserved               = true
    service_account        = { email = null, scopes = ["https://www.googleapis.com/auth/cloud-platform"] }
  },
]

partitions = [
  { partition_name = "pod", partition_nodeset_tpu = ["pod"], suspend_time = 120 },
]
