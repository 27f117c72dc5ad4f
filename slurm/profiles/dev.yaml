# The throwaway cluster that slurm/devcluster starts. Its GPUs are only scheduled, so the ranks train on CPUs.
partition: dev
gpus_per_node: 4
pretend_gpus: true
shards: 4
time: "00:30:00"
