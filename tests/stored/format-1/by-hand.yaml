format: 1
calls:
  actor_gen:    {first_device: 0, dp: 2, tp: 1, pp: 1}
  ref_inf:      {first_device: 0, dp: 1, tp: 1, pp: 1}
  critic_inf:   {first_device: 1, dp: 1, tp: 1, pp: 1}
  actor_train:  {first_device: 0, dp: 1, tp: 1, pp: 2, recompute: true}
  critic_train: {first_device: 0, dp: 2, tp: 1, pp: 1}
