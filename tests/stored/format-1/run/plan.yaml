format: 1
calls:
  actor_gen:
    first_device: 0
    dp: 2
    tp: 1
    pp: 1
    micro_batch_tokens: 3
    recompute: false
    offload: false
    prefetch: 0
    cache_tokens: 64
  ref_inf:
    first_device: 0
    dp: 1
    tp: 1
    pp: 1
    micro_batch_tokens: 54
    recompute: false
    offload: false
    prefetch: 0
  critic_inf:
    first_device: 1
    dp: 1
    tp: 1
    pp: 1
    micro_batch_tokens: 54
    recompute: false
    offload: false
    prefetch: 0
  actor_train:
    first_device: 0
    dp: 1
    tp: 1
    pp: 2
    micro_batch_tokens: 54
    recompute: true
    offload: false
    prefetch: 0
  critic_train:
    first_device: 0
    dp: 2
    tp: 1
    pp: 1
    micro_batch_tokens: 28
    recompute: false
    offload: false
    prefetch: 0
order:
- actor_gen
- ref_inf
- critic_inf
- actor_train
- critic_train
predicted:
  step_seconds: 0.11231800065104577
  save_seconds: 1.00006336
  host_memory_gb_per_node: 1.200221217104
  peak_memory_gb:
  - 9.350407199999999e-05
  - 8.758503199999999e-05
  starts:
    reallocate actor_gen: 0.0
    actor_gen: 0.00396974177027648
    reward_fn: 0.022484637181170858
    reward: 0.0294079994793644
    ref_inf: 0.022484637181170858
    reallocate critic_inf: 0.00396974177027648
    critic_inf: 0.022484637181170858
    advantages: 0.03459127756931896
    actor_train: 0.03678007756931895
    reallocate ref_follow: 0.059108736558439956
    ref_follow: 0.06307847511698483
    critic_train: 0.0650791543982216
  seconds:
    reallocate actor_gen: 0.00396974177027648
    actor_gen: 0.018514895410894378
    reward_fn: 0.006923362298193542
    reward: 0.005038900316186368
    ref_inf: 0.012106640388148099
    reallocate critic_inf: 0.00310463400347058
    critic_inf: 0.011913242501395
    advantages: 0.0021887999999999908
    actor_train: 0.02232865898912101
    reallocate ref_follow: 0.0039697385585448774
    ref_follow: 0.0020006792812367613
    critic_train: 0.04723884625282415
  memory_gb:
    reallocate actor_gen: 4.0192e-05
    actor_gen: 6.049548875e-05
    ref_inf: 6.2225032e-05
    reallocate critic_inf: 3.424e-05
    critic_inf: 5.6470792e-05
    actor_train: 9.350407199999999e-05
    reallocate ref_follow: 3.8656e-05
    ref_follow: 3.8656e-05
    critic_train: 8.5832232875e-05
  profile: measured
