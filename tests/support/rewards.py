"""The reward pool and the retokenizer, made as a rank makes them."""

import numpy as np

from conf.site import cache_folder
from runtime.data.text import Text
from runtime.rewards.batch import BatchCalls
from runtime.rewards.pool import RewardPool
from runtime.rewards.retokenize import Retokenizer
from runtime.rewards.totals import RewardTotals
from runtime.rewards.trainer_state import trainer_state
from search.plan.scorers import Scorers


class pool_of:
    """The one scorer of a job with one node."""

    def __init__(self, config, inputs):
        self._config, self._rows = config, len(Text(inputs.data).rows)
        self._pool = RewardPool(config.reward, config.seed)
        scored = bool(config.models["reward"].path)
        self._totals = RewardTotals(config.reward, has_reward_model=scored)
        self.close = self._pool.close

    def score(self, folder, rows, responses, steps_done=0, extras=()):
        state = trainer_state(self._config, self._rows, steps_done)
        chunks = Scorers.of(self._config).chunks(rows)
        calls = BatchCalls(self._pool, Text(folder), rows, chunks, state)
        results = calls.results(dict(enumerate(map(np.asarray, responses))))
        return self._totals.add_up(results, len(rows), extras)


def retokenizer_of(checked):
    cache = cache_folder(checked.config.cache_dir)
    return Retokenizer(checked.config.data, checked.inputs, "reward", "actor", cache)
