# A noise generator against the tiny UCM model. Time and result: docs/recipes.md.
#   daliclip train perturbation-ucm --train-data UCM/train.jsonl --output runs/noise
task: perturbation
model: runs/ucm
global_batch_size: 16
noise_hosts: 2
steps: 200
lr: 3e-4
schedule: restarts
restart_every: 200
warmup: 0
temperature: [0.5, 0.25]  # the published 0.07 is for batches of 600
temperature_steps: 200
flip: 0.5
