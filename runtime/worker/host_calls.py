"""The calls that see a whole step, on the last rank's CPU."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from types import ModuleType

import numpy as np

from conf.errors import InputError
from runtime.algorithms.loading import load_function
from runtime.data.text import Text
from runtime.rewards.retokenize import Retokenizer
from runtime.samples import Results, Samples
from runtime.transport.requests import Reply
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.sample_store import Columns
from search.plan.graph import RESPONSE, Kind

LOGGED_SAMPLES = 64
# By batch, the columns that reward functions logged for samples.jsonl.
Extras = dict[int, list[dict[str, object]]]
_text = cache(Text)


@dataclass(kw_only=True)
class HostCalls:
    """Runs the algorithm's functions, such as advantages, and adds up a reward's parts."""

    rank: int
    # The algorithm's Python module.
    module: ModuleType
    # By retokenize call.
    retokenizers: Mapping[str, Retokenizer]
    # By the key of its score: a reward model's name in metrics and samples, and its weight.
    reward_models: Mapping[str, tuple[str, float]]
    extras: Extras

    def perform(self, loader: BatchLoader) -> tuple[Columns, Reply]:
        handlers = {
            Kind.FUNCTION: self._function,
            Kind.RETOKENIZE: self._retokenize,
            Kind.REWARD: self._reward,
        }
        samples, reply = loader.samples([self.rank]), Reply()
        return handlers[loader.call.kind](loader, samples, reply), reply

    def _function(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        call, results = loader.call, Results(loader.call)
        batch = replace(samples.batch(loader.sample_ids), state=loader.request.state)
        returned = load_function(self.module, call.fn or "")(batch)
        results.add(loader.sample_ids, samples.lengths(loader.sample_ids), returned)
        try:
            reply.state = json.loads(json.dumps(batch.state))
        except (TypeError, ValueError) as error:
            raise InputError(f"batch.state must be plain data. {error}.") from None
        reply.means = results.metrics()
        return results.columns()

    def _retokenize(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        retokenizer = self.retokenizers[loader.call.name]
        texts = retokenizer.tokens(loader.folder, loader.data_rows(), _responses(samples))
        return {key: dict(enumerate(texts)) for key in loader.call.writes}

    def _reward(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        """Adds up the scores. An invalid one makes the reward NaN, which algorithms leave out."""
        [key] = loader.call.writes
        call, main = loader.call, loader.call.response == RESPONSE
        reward = np.full(len(loader.sample_ids), 0 if call.reads else np.nan, np.float32)
        for part in call.reads:
            scores = np.concatenate(list(samples.columns[part].values()))
            name, weight = self.reward_models.get(part, (None, 1.0))
            reward += weight * scores if weight else 0
            if name and main:
                reply.means[f"reward/{name}"] = _finite_mean(scores)
        reward[~np.isfinite(reward)] = np.nan
        if call.reads:
            reply.means["reward" if main else key] = _finite_mean(reward)
        if main and call.reads:
            reply.totals["invalid_rewards"] = int(np.isnan(reward).sum())
        if main and not call.only_watches:
            reply.means["no_spread_share"] = _zero_std_groups(reward, call.samples_per_row)
        if main:
            extras = self.extras.pop(loader.request.step, [])
            if not loader.request.evaluating:
                reply.logged_samples = _logged_samples(loader, _responses(samples), reward)
                for line, extra in zip(reply.logged_samples, extras, strict=False):
                    # A logged column never replaces one of the file's own.
                    taken = {*line, "step", "format"}
                    line |= {f"extra/{n}" if n in taken else n: v for n, v in extra.items()}
        return {key: dict(enumerate(reward[:, None]))}


def _responses(samples: Samples) -> list[np.ndarray]:
    return list(samples.columns[samples.call.response].values())


def _finite_mean(scores: np.ndarray) -> tuple[float, float]:
    valid = scores[np.isfinite(scores)]
    return float(valid.sum(dtype=float)), len(valid)


def _zero_std_groups(reward: np.ndarray, per_row: int) -> tuple[float, float]:
    """How many groups have equal rewards, of how many. With one sample a row, the step is one."""
    groups = reward.reshape(-1, per_row if per_row > 1 else len(reward))
    varied = np.fmax.reduce(groups, 1) > np.fmin.reduce(groups, 1)
    return (int((~varied).sum()), len(groups)) if groups.shape[1] > 1 else (0, 0)


def _logged_samples(
    loader: BatchLoader, responses: list[np.ndarray], reward: np.ndarray
) -> list[dict[str, object]]:
    text = _text(loader.folder)
    return [
        {"prompt": text.prompt(row), "completion": text.completion(tokens), "reward": float(score)}
        for row, tokens, score in zip(
            loader.data_rows()[:LOGGED_SAMPLES], responses, reward, strict=False
        )
    ]
