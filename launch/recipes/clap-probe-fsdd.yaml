# A linear probe on the frozen model from clap-fsdd.yaml. Time and result: docs/recipes.md.
#   daliclip train clap-probe-fsdd --train-data FSDD/train.jsonl --output runs/clap-probe
task: probe
model: runs/clap
freeze: media
augment: false  # so the features are computed once
normalize_features: true
loss: ce
global_batch_size: 60
epochs: 30
lr: 0.02
log_every: 50
