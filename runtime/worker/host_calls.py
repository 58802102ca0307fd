"""The calls that see a whole step, on the last rank's CPU."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from conf.errors import InputError
from runtime.algorithms.loading import Functions
from runtime.algorithms.maths import ROUNDING
from runtime.data.episode import Episode
from runtime.journal import append_lines, sync_file
from runtime.rewards.retokenize import Retokenizer
from runtime.samples import Results, Samples
from runtime.transport.requests import Reply
from runtime.worker.batch_loader import BatchLoader
from runtime.worker.filters import OUTPUTS, choose, has_spread, read_outputs
from runtime.worker.sample_log import LOGGED_SAMPLES, FunctionResults, sample_lines
from runtime.worker.sample_store import Columns
from search.plan.graph import RESPONSE, Kind

# The score call fills it, and the reward call empties it.
ResultsByBatch = dict[int, FunctionResults]


@dataclass(kw_only=True)
class HostCalls:
    """Runs the algorithm's functions, such as advantages, and adds up a reward's parts."""

    rank: int
    functions: Functions
    # By retokenize call.
    retokenizers: Mapping[str, Retokenizer]
    # By the key of its score: a reward model's name in metrics and samples, and its weight.
    reward_models: Mapping[str, tuple[str, float]]
    # The name of an environment whose `get_reward` is a part of the reward.
    environment_reward: str | None
    leaves_out_none: bool
    # The rows that a filter keeps.
    kept_rows: int
    # Where held-out answers go, if they are saved. They are too many to pass through the master.
    eval_samples: Path | None
    function_results: ResultsByBatch

    def perform(self, loader: BatchLoader) -> tuple[Columns, Reply]:
        handlers = {
            Kind.FUNCTION: self._function,
            Kind.FILTER: self._filter,
            Kind.RETOKENIZE: self._retokenize,
            Kind.REWARD: self._reward,
        }
        samples, reply = loader.samples([self.rank]), Reply()
        return handlers[loader.call.kind](loader, samples, reply), reply

    def _function(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        return _collect(loader, samples, reply, self._call_function(loader, samples, reply))

    def _filter(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        call, rows = loader.call, len(loader.request.rows)
        if call.fn:
            returned = self._call_function(loader, samples, reply)
            priority, keep = read_outputs(call, returned, rows)
            if loader.whole_rows:  # Half a pair is of no use, and must not take a row's place.
                keep = keep & keep.all(1, keepdims=True)
            metrics = {name: value for name, value in returned.items() if name not in OUTPUTS}
            _collect(loader, samples, reply, metrics)
        else:
            rewards = np.concatenate(list(samples.columns[call.reads[0]].values()))
            # A model's scores of equal answers differ by rounding, and so by the plan.
            weight = sum(abs(weight) for _, weight in self.reward_models.values())
            tolerance = weight * ROUNDING[samples.options["dtype"]]
            priority = has_spread(rewards.reshape(rows, -1), tolerance)[:, None]
            keep = np.ones((rows, call.samples_per_row), bool)
            flat = max(0, self.kept_rows - int(priority.sum()))
            reply.means["kept_no_spread_share"] = (flat, self.kept_rows)
        reply.kept_rows, reply.dropped = choose(priority, keep, self.kept_rows)
        return {}

    def _call_function(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Any:
        batch = replace(samples.batch(loader.sample_ids), state=loader.request.state)
        returned = self.functions[loader.call.fn or ""](batch)
        try:
            reply.state = json.loads(json.dumps(batch.state))
        except (TypeError, ValueError) as error:
            raise InputError(f"batch.state must be plain data. {error}.") from None
        return returned

    def _retokenize(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        retokenizer = self.retokenizers[loader.call.name]
        episodes = list(samples.episodes().values())
        texts = retokenizer.tokens(loader.folder, loader.data_rows(), _responses(samples), episodes)
        return {key: dict(enumerate(texts)) for key in loader.call.writes}

    def _reward(self, loader: BatchLoader, samples: Samples, reply: Reply) -> Columns:
        """Adds up the scores. An invalid one makes the reward NaN, which algorithms leave out."""
        [key] = loader.call.writes
        call, main = loader.call, loader.call.response == RESPONSE
        reward = np.full(len(loader.sample_ids), 0 if call.reads else np.nan, np.float32)
        episodes, others = list(samples.episodes().values()), {}
        for part in call.reads:
            scores = np.concatenate(list(samples.columns[part].values()))
            name, weight = self.reward_models.get(part, (None, 1.0))
            reward += weight * scores if weight else 0
            if name and main:
                others[name] = scores
        if episodes and self.environment_reward:
            scores = np.array([each.reward for each in episodes], np.float32)
            reward = self._with_environment(loader, reward, scores)
            others |= {self.environment_reward: scores} if main else {}
        reply.means |= {f"reward/{name}": _finite_mean(each) for name, each in others.items()}
        reward[[n for n, each in enumerate(episodes) if each.invalid]] = np.nan
        reward[~np.isfinite(reward)] = np.nan
        if has_parts := bool(call.reads or self.environment_reward):
            reply.means["reward" if main else key] = _finite_mean(reward)
        if main and has_parts:
            reply.totals["invalid_rewards"] = int(np.isnan(reward).sum())
        if main and not call.only_watches:
            reply.means["no_spread_share"] = _zero_std_groups(reward, call.samples_per_row)
        if main:
            self._log(loader, samples, episodes, reward, others, reply)
        return {key: dict(enumerate(reward[:, None]))}

    def _with_environment(
        self, loader: BatchLoader, reward: np.ndarray, scores: np.ndarray
    ) -> np.ndarray:
        """None, which is NaN here, is left out of the sum, unless all its parts are None."""
        if not loader.call.reads:
            return scores.copy()
        left_out = np.isnan(scores) & self.leaves_out_none
        weighted = any(weight for _, weight in self.reward_models.values())
        if loader.call.response == RESPONSE and not weighted:
            found = self.function_results.get(loader.request.step, FunctionResults()).scores
            own = [each for name, each in found.items() if "/" not in name]
            left_out &= ~np.isnan(own).all(0)
        return reward + np.where(left_out, 0, scores)

    def _log(
        self,
        loader: BatchLoader,
        samples: Samples,
        episodes: list[Episode],
        reward: np.ndarray,
        others: dict[str, np.ndarray],
        reply: Reply,
    ) -> None:
        request, rows = loader.request, loader.data_rows()
        found = self.function_results.pop(request.step, FunctionResults())
        scores = others | found.scores
        parts = _responses(samples), reward, scores, found.extras, episodes
        if not request.evaluating:
            reply.logged_samples = sample_lines(loader.folder, rows[:LOGGED_SAMPLES], *parts)
            return
        named = {"reward": reward} | {f"reward/{name}": each for name, each in scores.items()}
        reply.scores = {name: each.tolist() for name, each in named.items() if scores}
        if self.eval_samples:
            lines = sample_lines(loader.folder, rows, *parts)
            append_lines(self.eval_samples, request.steps_done, lines)
            sync_file(self.eval_samples)


def _collect(loader: BatchLoader, samples: Samples, reply: Reply, returned: Any) -> Columns:
    results = Results(loader.call)
    results.add(loader.sample_ids, samples.lengths(loader.sample_ids), returned)
    reply.means = results.metrics()
    return results.columns()


def _responses(samples: Samples) -> list[np.ndarray]:
    return list(samples.columns[samples.call.response].values())


def _finite_mean(scores: np.ndarray) -> tuple[float, float]:
    valid = scores[np.isfinite(scores)]
    return float(valid.sum(dtype=float)), len(valid)


def _zero_std_groups(reward: np.ndarray, per_row: int) -> tuple[float, float]:
    """How many groups have equal rewards, of how many. With one sample a row, the step is one."""
    groups = reward.reshape(-1, per_row if per_row > 1 else len(reward))
    return (int((~has_spread(groups)).sum()), len(groups)) if groups.shape[1] > 1 else (0, 0)
