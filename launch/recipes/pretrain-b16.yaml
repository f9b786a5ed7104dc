# pretrain-ucm at full size, for 64 GPUs. It has not been run; docs/pretraining.md has its plan.
# The shards have alt-text in .txt, and a long caption in their JSON. The suite is a folder of CLIP_benchmark's sets.
#   daliclip train pretrain-b16 --train-data 'shards/*.tar' --val-data suite --best-metric mean --output runs/b16
model: ViT-B-16
context_length: 248
caption_column: txt:0.5,long:0.5
captions_per_image: 2
early_image_size: [112, 160]
global_batch_size: 32768
samples: 12.8B
lr: 1e-3
schedule: constant
warmup: 2000
cooldown: 0.2
keep_every: 25000
