data:
  source: logs
  columns: {obs: [channel, interest, fatigue], step: step, time: date}
algo: {name: iql, hidden: [64, 64], gamma: 1, beta: 10, actor_lr: 0.002, critic_lr: 0.002, value_lr: 0.002}
updates: 1500
