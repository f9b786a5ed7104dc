# RWKV-CLIP's published run: 8 GPUs, 32 epochs of YFCC15M with three captions an image. Not run at this size.
#   daliclip train rwkv-clip-b32-yfcc15m --nproc 8 --train-data yfcc15m.rec --output runs/rwkv
model: RWKV-CLIP-B-32
batch_size: 512
global_batch_size: 4096
steps: 117696
precision: bf16
lr: 1e-3
betas: [0.9, 0.98]
eps: 1e-8
weight_decay: 0.2
decay_all: true
schedule: onecycle
warmup: 0.1
cycle_momentum: true
grad_clip: 1
crop_scale: [0.7, 1]
crop_ratio: [0.8, 1.25]
interpolation: bilinear
flip: 0.5
