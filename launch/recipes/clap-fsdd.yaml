# A small CLAP on spoken digits. Time and result: docs/recipes.md.
#   daliclip train clap-fsdd --train-data FSDD/train.jsonl --output runs/clap
model: CLAP-mini
global_batch_size: 32
steps: 700
lr: 1e-3
log_every: 50
