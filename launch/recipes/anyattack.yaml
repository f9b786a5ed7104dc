# AnyAttack's published pre-training: 4 GPUs, 5 epochs of LAION-400M. Not run at this size.
#   daliclip train anyattack --nproc 4 --train-data 'laion400m/*.tar' --output runs/anyattack
task: perturbation
model: ViT-B-32-quickgelu
pretrained: openai
batch_size: 600
epochs: 5
precision: fp16
lr: 1e-4
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.01
decay_all: true
grad_clip: 0
schedule: restarts
restart_every: 5000
warmup: 0
crop_scale: [0.08, 1]
interpolation: bilinear
flip: 0.5
rotate: 15
