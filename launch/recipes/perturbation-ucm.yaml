# A noise generator against the tiny UCM model. Time and result: docs/recipes.md.
#   daliclip train launch/recipes/perturbation-ucm.yaml --train-data UCM/train.jsonl --output runs/noise
task: perturbation
model: runs/ucm
global_batch_size: 16
noise_hosts: 2
steps: 200
lr: 3e-4
schedule: restarts
restart_every: 200
warmup: 0
temperature_steps: 50
flip: 0.5
