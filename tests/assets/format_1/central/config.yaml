seed: 0
device: auto
protocol: corrected
trainer: central
plugins: []
data:
  roots: []
  connectivity: null
  annotations: null
  scenes: null
  labels: null
benchmark:
  name: demo
  train_split: train
  validation_splits:
  - val_seen
  shuffle_instructions: false
vision:
  houses: demo
  renderer: builtin
  width: 32
  height: 32
  vfov_deg: 60.0
  encoder: colours
  blank: false
  scene_memory_gb: 8.0
policy:
  name: duet
  tokenizer: demo
  max_tokens: 200
  max_steps: 7
  bert: null
  width: 4
  heads: 2
  feedforward_width: 4
  text_layers: 1
  panorama_layers: 1
  cross_layers: 1
  fusion: dynamic
  dropout: 0.0
  feature_dropout: 0.0
  init: content_first
sdb:
  hypotheses: 3
  rank: 2
  heads: 2
  feedforward_ratio: 2
  expansion: shift
  noise_std: 0.1
  shift_base: normalised
  selection: stable
  cues:
  - alignment
  - confidence
  - stability
  confidence_grad: false
  execution: hard
  rho: 0.5
  regularise: true
  agreement_weight: 0.01
  smoothness_weight: 0.01
  diversity_weight: 0.5
  loss_scale_lr: 1.0e-05
train:
  runner: batched
  init: null
  objective: dagger
  optimiser: adamw
  iterations: 2
  batch_size: 2
  lr: 0.002
  schedule: linear
  warmup: 30
  weight_decay: 0.01
  max_grad_norm: 5.0
  teacher_weight: 1.0
  sample_weight: 0.3
  expert: spl
  discount: 0.9
  entropy_weight: 0.01
  best_by: spl
  validate_every: 250
  log_every: 50
federated:
  method: pfednavi
  clients: []
  rounds: 2
  participation: 0.2
  local_epochs: 5.0
  finetune_epochs: 5.0
  server_lr: 1.0
  alpha_lr: 0.1
  alpha_steps: 2
  alpha_threshold: 0.6
  w_init: 0.5
  w_optimiser: adam
  w_lr: 0.1
  w_steps: 1
  w_max_steps: 50
  target_loss: 3.0
  validate_every: 1
  checkpoint_every: 5
  memory_gb: 4.0
speaker:
  width: 512
  word_width: 256
  angle_width: 128
  dropout: 0.6
  feature_dropout: 0.3
  max_tokens: 120
back_translation:
  speaker: null
  dropout: 0.4
  teacher_weight: 0.6
eval:
  batch_size: 64
  episodes: 2
habitat: {}
