# The same task with a LoRA adapter, at a higher learning rate. From the repository's root:
#   python -m toolkit.launch --config-dir examples/short_definitions --config-name definitions_lora
defaults:
  - definitions
  - _self_

models:
  actor:
    lora_rank: 16
train:
  lr: 3e-4
