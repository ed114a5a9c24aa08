# Run from the repository's root: offbeat train --config examples/demo/job.yaml
data: examples/demo/cartpole.parquet
env: CartPole-v1
algo:
  name: iql
  hidden: [64, 64]
updates: 3000
evaluation:
  episodes: 20
