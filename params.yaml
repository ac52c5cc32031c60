format: 1                     # The version of this file's format.
seed: 0                       # Drives training only; the split, crops and validation have their own.

model:
  name: starter               # A preset, a hub id or a local diffusers folder.
  task: t2v                   # t2v, i2v, pose or trajectory.
  revision: null              # Hub branch, tag or commit. null: the latest, then pinned.
  components: {}              # Parts taken from elsewhere, such as {vae: path or hub id}.
  options: {}                 # Settings that only this model's family has.

data:
  source: examples/balls      # The dataset: a folder or s3://bucket/prefix. It is only ever read.
  fps: 8                      # Clips are resampled to this rate, never sped up to fit.
  resample: time              # time keeps the true speed; stride takes every nth frame, at the nearest speed.
  buckets: [[9, 64, 64]]      # Sample sizes, each [frames, height, width].
  pixel_budget: null          # Pixels per frame for automatic sizes; buckets then gives only the lengths.
  resize: center_crop         # center_crop, random_crop or stretch.
  crop_seed: 0                # Decides the random crops.
  windows: first              # Of a long clip: the first window, or all in a row.
  reader: auto                # auto uses decord where it is exact; pyav never does.
  val_fraction: 0.15          # Share of the clips kept for validation.
  val_folder: null            # The dataset's folder of validation clips. null: val or validation, if there is one.
  split_seed: 7               # Decides which clips are kept for validation.
  max_set_aside: 0.5          # A run stops if a larger share of the clips is set aside.
  layout: auto                # auto, sidecars, or the one table or caption list to read.
  columns: {}                 # A table's own column names, such as {path: Clip, caption: Notes}.
  caption_lines: joined       # A caption file's lines: joined as one caption, or alternatives.
  default_caption: null       # For clips without a caption. null: set them aside.
  id_token: null              # A trigger word, put before each caption that lacks it.
  repeats: {}                 # Uses per epoch by folder or file, such as {rare: 5}.

latents:
  tiling: auto                # VAE tiling; auto tiles frames above 720×1280.

train:
  mode: full                  # lora trains an adapter; full trains every weight.
  init_from: null             # An earlier LoRA or model to start from.
  steps: 1000                 # Optimiser steps.
  batch_size: 8               # Samples per optimiser step, over all processes together.
  lr: 0.003                   # Peak learning rate.
  schedule: cosine            # constant, linear or cosine.
  warmup_steps: 100           # Steps over which the rate rises to its peak.
  optimiser: adamw            # adamw, or adamw_8bit (the 8bit extra).
  betas: [0.9, 0.999]         # AdamW's decay rates.
  weight_decay: 0.01          # AdamW's weight decay, on matrices only.
  max_grad_norm: 1            # Gradients are clipped to this norm. null: never.
  precision: auto             # auto: bf16 on CUDA, else fp32.
  lora_rank: 32               # Rank of the adapter.
  lora_alpha: 32              # The adapter is scaled by alpha / rank.
  lora_targets: null          # Regex of the layers to adapt. null: attention projections.
  caption_dropout: 0.1        # Share of samples trained without their caption.
  noise_levels: authors       # How noise levels are drawn: authors (the model's own way), uniform or logit_normal.
  noise_shift: 3              # Above 1 moves the drawn levels towards pure noise.
  ema_decay: null             # Validate and export a moving average of the weights, such as 0.999.
  keep_best: false            # Export the weights with the lowest validation loss, not the last.
  patience: null              # Stop after this many validations without a new best.
  log_every: 10               # Steps between points of the loss curve.
  validate_every: 200         # Steps between validations. 0: only at the end.
  checkpoint_every: 250       # Steps between checkpoints. 0: only at the end or when stopped.
  keep_checkpoints: 3         # How many of the latest checkpoints stay on disk.
  sample_videos: false        # Generate decode.prompts at each checkpoint, beside the base model's.
  micro_batch_size: null      # Most samples a process takes at once; gradients accumulate. null: all.
  gradient_checkpointing: auto # auto (as little as fits), off, selective (keeps attention outputs) or full.
  fp8: false                  # Store the blocks' frozen weights in 8 bits while training.
  offload: 0                  # Share of the blocks whose frozen weights wait in host memory.
  processes: 1                # Processes on each machine: one per GPU.
  nodes: 1                    # Machines. All but this one run `reeltune join`.
  parallelism: ddp            # ddp gives every process the whole model; fsdp shards it.
  compile: false              # torch.compile each block.
  attention: null             # A diffusers attention back end, such as flash. null: PyTorch chooses.
  tf32: true                  # Let CUDA multiply float32 matrices in TF32.
  deterministic: false        # Use only CUDA kernels that repeat exactly. Slower.

validate:
  evaluation_steps: 5         # Noise levels at which each sample is scored.
  max_samples: 64             # Most validation samples to score. null: all.
  seed: 0                     # Seeds the validation noise, together with each sample's key.
  batch_size: 8               # Samples scored at once; the numbers do not depend on it.

decode:
  prompts:                    # Videos to generate after training. Empty: two dataset captions.
    - a red ball moves left
    - a red ball moves right
    - a red ball moves up
    - a red ball moves down
    - a green ball moves left
    - a green ball moves right
    - a green ball moves up
    - a green ball moves down
    - a blue ball moves left
    - a blue ball moves right
    - a blue ball moves up
    - a blue ball moves down
  clips: []                   # Clips that lend each prompt its image and control. Empty: chosen for you.
  negative_prompt: ''         # What guidance steers away from.
  guidance: 1.5               # Classifier-free guidance; 1 switches it off.
  steps: 20                   # Sampling steps.
  seed: 0                     # Seeds the sampling noise.
  size: null                  # [frames, height, width]. null: the most used bucket.
  lora_strength: 1            # Scales the LoRA; 0 switches it off.
  reconstructions: 2          # Cached latents to decode beside their source.

publish:
  experiment: reeltune        # The MLflow experiment.
  model_name: reeltune        # The registered model.
  margin: 0                   # Share by which val_loss must beat the champion's; 0.01 is 1%.
