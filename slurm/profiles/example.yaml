# A site, to copy and edit. Every key is optional; docs/cluster.md lists them all.
account: my-project
partition: cpu
time: "01:00:00"
memory: 8G
gpus_per_node: 4
shards: 32
# image: registry.example.org/team/yolobatch:1
# setup: module load apptainer

steps:
  train:
    partition: gpu
    gpu_type: a100
    cpus: 8 # for each GPU
    memory: 120G
    time: "12:00:00" # training saves and requeues itself shortly before this
  evaluate:
    partition: gpu
    memory: 16G
