# A head without a GPU, and up to 32 spot GPU workers that come and go with the work.
# Fill in every value that says "my-", as docs/clusters.md describes. Then:
#
#   ray up cluster/aws.yaml
#   ray dashboard cluster/aws.yaml    # an SSH tunnel to the Jobs API; leave it running
#   ray job submit --address http://127.0.0.1:8265 --working-dir jobs -- raycd run landsat-europe.yaml
#   ray down cluster/aws.yaml

cluster_name: raycd
auth_mode: token  # `ray up` copies your token to the nodes
max_workers: 32
upscaling_speed: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-west-2  # where the public Landsat and Sentinel-2 buckets are
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/raycd:latest
  container_name: raycd
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver, and no actor
    node_config:
      <<: &machine
        ImageId: ami-my-image  # Ubuntu with Docker, NVIDIA's driver and its container toolkit
        # It must admit SSH from your address, all traffic from itself, and nothing else.
        # Without a group, Ray makes one that admits SSH from anywhere.
        SecurityGroupIds: [sg-my-group]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 150, VolumeType: gp3}}
      InstanceType: m6i.2xlarge  # on demand, since a job ends with its head
      IamInstanceProfile: {Name: my-head-profile}  # your buckets, EC2, and passing the workers' role
  gpu:
    min_workers: 0
    max_workers: 32
    resources: {CPU: 8, GPU: 1}
    node_config:
      <<: *machine
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: my-worker-profile}  # your buckets

# A private registry needs its `docker login` here.
initialization_commands: []
# The image has everything. Ray's defaults would install more.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# Ray's default would serve the dashboard and the Jobs API on every interface.
head_start_ray_commands:
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379
