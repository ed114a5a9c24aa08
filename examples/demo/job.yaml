# Run from the repository's root: offbeat train --config examples/demo/job.yaml
data: examples/demo/cartpole.parquet
engine: ray  # stream through Ray Data, although a log this small needs no Ray
env: CartPole-v1
algo:
  name: iql
  hidden: [64, 64]
updates: 3000
evaluation:
  episodes: 20
