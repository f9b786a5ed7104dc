# Mixed captions, stages and a suite, in 3.5 minutes on one core: R@10 0.548. Run it beside the folder ucm/:
#   daliclip train pretrain-ucm --output runs/pretrain
model: ViT-mini
train_data:
  - {source: ucm/train.jsonl, caption_column: "captions:0.8,label:0.2"}
captions_per_image: 3
early_image_size: [32, 48]
global_batch_size: 64
samples: 20K
optimizer: muon
lr: 2e-3
val_data:
  - {name: retrieval, source: ucm/val.jsonl, caption_column: captions}
  - {name: zero-shot, source: ucm/val.jsonl, caption_column: none}
best_metric: retrieval/text_to_image_r10
val_every: 100
log_every: 50
