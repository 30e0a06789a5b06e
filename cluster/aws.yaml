# A cluster on EC2: `ray up cluster/aws.yaml`. First replace REGISTRY, BUCKET, AMI_ID and SECURITY_GROUP;
# docs/cluster.md has the steps.
cluster_name: bfdet
auth_mode: token  # `ray up` sends every node the token in ~/.ray/auth_token, and makes one if there is none.
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # One zone: gradients that cross zones are slower, and are charged for.
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/bfdet-ray:0.1.0
  container_name: bfdet
  run_options:
    - --ulimit nofile=65536:65536
    - --env BFDET_HOME=s3://BUCKET  # No disk is shared, so data and runs are here instead of in `~`.
    - --env AWS_DEFAULT_REGION=us-west-2

head_node_type: head
available_node_types:
  # On demand, and with no CPUs to offer: its memory is the driver's, and losing it ends the job.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      IamInstanceProfile: {Name: bfdet-head}
      <<: &machine
        ImageId: AMI_ID
        SecurityGroupIds: [SECURITY_GROUP]  # Without one, Ray makes its own, which opens SSH to every address.
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 300, VolumeType: gp3, Throughput: 500, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 48, GPU: 4}
    node_config:
      InstanceType: g5.12xlarge
      IamInstanceProfile: {Name: bfdet-worker}
      InstanceMarketOptions: {MarketType: spot}
      <<: *machine
  # For the stages between the GPU ones, and for decoding photos.
  cpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      IamInstanceProfile: {Name: bfdet-worker}
      InstanceMarketOptions: {MarketType: spot}
      <<: *machine
  # On demand: it is needed for minutes, and takes about as long to start again.
  llm:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 8, GPU: 1, bfdet_llm: 1}
    labels: {bfdet/role: llm}
    node_config:
      InstanceType: g6e.2xlarge
      IamInstanceProfile: {Name: bfdet-worker}
      <<: *machine

initialization_commands:
  - aws ecr get-login-password --region us-west-2 | docker login --username AWS --password-stdin REGISTRY
# Empty on purpose: Ray's defaults would install packages over the image's.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# The dashboard, which takes jobs, stays on loopback. `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - >-
    cd /opt/bfdet-ray && ray start --head --port=6379 --object-manager-port=8076 --num-cpus=0
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd /opt/bfdet-ray && ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
