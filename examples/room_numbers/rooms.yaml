# GRPO teaches SmolLM2 to look a room up and to report it. No held-out person is in the training
# data, so only the tool can give their rooms. From the repository's root:
#   python -m toolkit.launch --config-dir examples/room_numbers --config-name rooms
defaults:
  - config
  - override algorithm: grpo
  - _self_

cluster:
  devices_per_node: 2
models:
  actor:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  path: examples/room_numbers/train.csv
  chat_template: examples/room_numbers/chat_template.jinja
reward:
  fn: examples/room_numbers/tools.py:right_room
generation:
  tools: ["examples/room_numbers/tools.py:room"]
  max_turns: 1
  max_new_tokens: 48
  samples_per_prompt: 8
train:
  steps: 16
  batch_size: 2
  lr: 2e-5
  kl_coef: 0
eval:
  path: examples/room_numbers/held_out.csv
  samples_per_prompt: 4
  every_steps: 16
