# LoRA on the last blocks of SigLIP's towers, for aerial scenes. Time and result: docs/recipes.md.
#   daliclip train siglip-lora-ucm --train-data UCM/train.jsonl --output runs/lora
model: transformers:google/siglip-base-patch16-224
# The captions are made from the labels, which teaches class names in far fewer steps than UCM's sentences would.
caption_column: none
caption_template: "an aerial photo of a {}."
loss: clip
lora_rank: 16
freeze_media_blocks: 9
freeze_text_blocks: 9
global_batch_size: 20
steps: 32
lr: 2e-3
flip: 0.5
log_every: 4
