"""Every flag of open_clip's trainer, by the name that its parser gives it, and what stands for it here."""

# The value carries over as it is.
SAME_VALUE = {
    "model": "model",
    "pretrained": "pretrained",
    "batch_size": "batch_size",
    "lr": "lr",
    "eps": "eps",
    "wd": "weight_decay",
    "momentum": "momentum",
    "warmup": "warmup",
    "seed": "seed",
    "grad_clip_norm": "grad_clip",
    "grad_checkpointing": "activation_checkpointing",
    "torchcompile": "compile",
    "fsdp": "fsdp",
    "use_bn_sync": "sync_batch_norm",
    "image_mean": "image_mean",
    "image_std": "image_std",
    "force_quick_gelu": "quick_gelu",
    "force_context_length": "context_length",
    "force_patch_dropout": "patch_dropout",
    "max_image_pixels": "max_pixels",
    "audio_fill": "audio_fill",
    "log_metric_every_n_steps": "log_every",
    "log_every_n_steps": "log_every",
    "distill_model": "teacher",
    "distill_pretrained": "teacher_pretrained",
}
# The value is worked out, often from several flags. The first of ours is what a hint suggests.
WORKED_OUT = {
    "train_data": "--train-data",
    "train_data_upsampling_factors": "--train-weights, which are shares of the draws",
    "val_data": "--val-data",
    "imagenet_val": "--val-data imagenet=DIR",
    "imagenet_v2": "--val-data imagenet-v2=DIR",
    "epochs": "--epochs",
    "accum_freq": "--global-batch-size",
    "logs": "--output",
    "name": "--output",
    "remote_sync": "--output s3://BUCKET/NAME",
    "beta1": "--betas",
    "beta2": "--betas",
    "opt": "--optimizer",
    "lr_scheduler": "--schedule",
    "skip_scheduler": "--schedule constant --warmup 0",
    "epochs_cooldown": "--cooldown",
    "save_frequency": "--keep-epochs, or --checkpoint-epochs",
    "delete_previous_checkpoint": "--keep-last 1",
    "val_frequency": "--val-epochs",
    "zeroshot_frequency": "--val-epochs",
    "precision": "--precision",
    "device": "--device",
    "siglip": "--loss siglip",
    "lock_image": "--freeze media",
    "lock_text": "--freeze text",
    "lock_image_unlocked_groups": "--unfreeze-media-blocks, with one less than the number of groups",
    "lock_text_unlocked_layers": "--unfreeze-text-blocks, with one less than the number of groups",
    "text_layer_decay": "--layer-decay",
    "image_layer_decay": "--layer-decay",
    "audio_layer_decay": "--layer-decay",
    "force_image_size": "--image-size",
    "image_interpolation": "--interpolation",
    "aug_cfg": "--crop-scale, --crop-ratio, --color-jitter and --grayscale",
    "csv_img_key": "--media-column",
    "csv_caption_key": "--caption-column",
    "csv_separator": "--separator",
    "image_key": "--media-column",
    "json_text_key": "--caption-column",
    "json_text_key_probs": "--caption-column a:0.2,b:0.8",
    "text_key": "--caption-column",
    "coca_caption_loss_weight": "--caption-loss",
    "coca_contrastive_loss_weight": "--caption-loss, as the ratio of the two weights",
    "use_naflex": "--max-patches",
    "naflex_seq_lens": "--max-patches",
    "report_to": "--wandb-project; TensorBoard is always written",
    "wandb_project_name": "--wandb-project",
    "torchcompile_mode": "--cuda-graphs",
}
_EXPLAINED = {
    "train_num_samples val_num_samples": "Samples are counted for you.",
    "dataset_type audio_ext": "The format is recognised.",
    "dataset_resampled": "Each epoch shows every sample once, in a new order.",
    "local_loss gather_with_grad loss_dist_impl siglip_chunk_size": "The loss is always local, and its gradient exact.",
    "resume": "The same command resumes. An open_clip checkpoint brings only its weights, through --pretrained.",
    "save_most_recent": "The latest checkpoints are always kept.",
    "workers persistent_workers audio_multiprocessing_context": "DALI decodes in threads: see --decode-threads.",
    "remote_sync_frequency remote_sync_protocol": "A run in a bucket is uploaded as it goes.",
    "dist_url dist_backend no_set_device_rank ddp_static_graph": "The launcher sets this up: see --nproc and --nodes.",
    "fsdp_checkpoint": "Checkpoints are always whole, and move freely between runs with and without --fsdp.",
    "fsdp_no_reshard_after_forward fsdp_offload_cpu": "Missing: --fsdp always reshards, and never offloads.",
    "torchcompile_strategy torchcompile_backend torchcompile_dynamic torchcompile_pass_break": (
        "--compile has one way of working."
    ),
    "val_retrieval_chunk_size val_retrieval_precision": "Retrieval is always ranked in chunks, in float32.",
    "cache_dir": "Set HF_HOME to move the downloads.",
    "log_local debug train_loss_ema_samples wandb_notes": "Missing: rank 0 logs each figure plainly.",
    "copy_codebase": "See `daliclip submit --snapshot`.",
    "force_custom_text": "Either layout of the text tower's weights loads.",
    "lock_image_freeze_bn_stats": "A frozen batch norm always keeps its statistics.",
    "lock_text_freeze_layer_norm text_pooler_in_head": "Missing: a layer is frozen with its block.",
    "pretrained_image": "Set timm_model_pretrained in the configuration, or use --model timm:NAME+transformers:ID.",
    "pretrained_audio": "Missing: --pretrained takes the weights of both towers.",
    "image_resize_mode": "Set resize_mode under preprocess_cfg in a local-dir: model's configuration.",
    "lr_cooldown_end lr_cooldown_power": "Missing: the cool-down is linear, and ends at 0.",
    "opt_kwargs": "Missing. The optimizers are always fused.",
    "opt_fallback_list": "Muon takes the blocks' matrices, and AdamW the rest.",
    "wd_exclude_patterns": "Missing: vectors, scalars and position tables are what is not decayed.",
    "use_bnb_linear": "Missing: see --float8.",
    "audio_trunc audio_fusion": "The model's configuration decides on fusion; else a long clip gives any window.",
    "audio_int16_normalize": "Missing: sound is not quantised.",
    "audio_zeroshot_dataset audio_zeroshot_split audio_zeroshot_audio_key audio_zeroshot_target_key "
    "audio_zeroshot_class_key audio_zeroshot_templates audio_zeroshot_workers audio_zeroshot_multiprocessing_context": (
        "Give the set's files as --val-data, with --label-column and --template."
    ),
    "fused_caption_loss caption_loss_compute_dtype caption_loss_chunk_size": (
        "The caption loss is always taken in tiles, in float32."
    ),
    "text_attention_mask": "A token with the padding's id counts as padding.",
    "caption_z_loss_weight": "Missing: the caption loss has no z term.",
    "force_naflex_vision": "Missing: --max-patches needs a model that is NaFlex as it stands.",
    "naflex_num_train_image_tokens naflex_patch_sizes naflex_patch_size_probs force_naflex_patch_interp "
    "naflex_seq_len_probs naflex_max_tokens_per_batch naflex_max_text_tokens naflex_batch_divisor naflex_loss_scale "
    "naflex_pad_multiple": "Missing: every batch has the same number of samples, and one --max-patches.",
    "length_bucketing bucket_pool bucket_chunk bucket_prefetch_pools text_pad_multiple": (
        "Captions are packed end to end, so they need no bucketing."
    ),
}
EXPLAINED = {name: text for names, text in _EXPLAINED.items() for name in names.split()}
# Flags that are spelled otherwise than the parser's name for them.
_SPELLINGS = {
    "visual_layer_decay": "image_layer_decay",
    "wd_exclude": "wd_exclude_patterns",
    "text_pooler_own_group": "text_pooler_in_head",
    "audio_zeroshot_template": "audio_zeroshot_templates",
}


def advice(name: str) -> tuple[str | None, str] | None:
    """For a flag of open_clip's, with underscores: our setting if there is one, and a sentence."""
    for spelling in (_SPELLINGS.get(name, name), name.removeprefix("no_")):
        if spelling in SAME_VALUE:
            return SAME_VALUE[spelling], f"Did you mean --{SAME_VALUE[spelling].replace('_', '-')}?"
        if spelling in WORKED_OUT:
            return WORKED_OUT[spelling][2:].split()[0].strip(",;").replace(
                "-", "_"
            ), f"Did you mean {WORKED_OUT[spelling]}?"
        if spelling in EXPLAINED:
            return None, EXPLAINED[spelling]
    return None
