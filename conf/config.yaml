# Every key and its default is declared in the schema; docs/configuration.md lists them.
defaults:
  - schema
  - _self_
  - algorithm: ppo
  - cluster: local
