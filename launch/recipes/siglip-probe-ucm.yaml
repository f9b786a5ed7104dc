# A linear probe on frozen SigLIP. Time and result: docs/recipes.md.
#   daliclip train siglip-probe-ucm --train-data UCM/val.jsonl --output runs/probe
task: probe
model: transformers:google/siglip-base-patch16-224
freeze: media
augment: false  # so the features are computed once
normalize_features: true
loss: ce
global_batch_size: 30
epochs: 100
lr: 0.05
weight_decay: 0.01
log_every: 70
