# The tiny RWKV-CLIP on two CPU ranks. Time and result: docs/recipes.md.
#   daliclip train rwkv-clip-tiny-ucm --nproc 2 --train-data ucm.rec --output runs/rwkv-tiny
model: RWKV-CLIP-tiny
context_length: 32  # UCM's captions are short, and this text tower works on its padding too
global_batch_size: 64
steps: 650
lr: 2e-3
eps: 1e-8
cycle_momentum: true
crop_scale: [0.7, 1]
crop_ratio: [0.8, 1.25]
interpolation: bilinear
flip: 0.5
log_every: 50
