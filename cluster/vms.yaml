# GPU machines on AWS, for `ray up`. Studies go to an s3:// folder, so the nodes share no disk.
# Fill in `docker.image`, `ImageId`, `SubnetId`, `Groups` and both `IamInstanceProfile`s. The head's profile must also
# start and stop instances, and pass the workers' role. The VPC needs a route out, to the registry, the Hub and S3.
#
#   pip install 'ray[default]'
#   ray up cluster/vms.yaml                  # sends your Ray token to the cluster
#   ray exec cluster/vms.yaml 'ray status'   # wait for the first GPU machine, or the study is refused
#   ray dashboard cluster/vms.yaml &
#   RAY_AUTH_MODE=token ray job submit --address http://127.0.0.1:8265 -- \
#       tiltlab run experiments/gpu-8b.yaml resources.trials_at_once=3 --out s3://BUCKET/gpu-8b
#   ray down cluster/vms.yaml
cluster_name: tiltlab
auth_mode: token
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true # Run `ray up` inside the VPC.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/tiltlab:0.1.0
  container_name: tiltlab
  worker_run_options: [--gpus=all] # Ray only picks NVIDIA's runtime, which shows a plain image no GPU.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image ami-00000000000000000 # Ubuntu, with Docker and NVIDIA's driver and container toolkit
      IamInstanceProfile: {Name: tiltlab-head} # may use the bucket, and start workers
      NetworkInterfaces: &private # Without it, the subnet decides whether a node gets a public address.
        - DeviceIndex: 0
          AssociatePublicIpAddress: false
          SubnetId: subnet-00000000000000000
          Groups: [sg-00000000000000000] # lets in the other nodes, and SSH from inside the VPC
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 1000, VolumeType: gp3}
  gpu:
    min_workers: 1 # enough for one trial
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      IamInstanceProfile: {Name: tiltlab-worker} # may use the bucket
      NetworkInterfaces: *private
      BlockDeviceMappings: *disk

# The image has everything. Left out, these would install a nightly Ray.
setup_commands: []
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address="$RAY_HEAD_IP":6379
