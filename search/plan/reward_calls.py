"""Expands a `reward` call into a call for each reward model, one for the functions, and the sum."""

from collections.abc import Collection
from dataclasses import replace

from conf.errors import InputError
from conf.schema import Config
from search.plan.graph import Call, Kind


def reward_weights(config: Config) -> dict[str, float]:
    """The run's reward models, each with the weight of its score."""
    first = {"reward": config.reward.model_weight} if config.models["reward"].path else {}
    weights = {role: model.reward_weight for role, model in sorted(config.models.items())}
    return first | {role: weight for role, weight in weights.items() if weight is not None}


def has_weighted_model(config: Config) -> bool:
    """Whether a model's score enters the reward. One with a weight of 0 is only logged."""
    return any(reward_weights(config).values())


def expand_reward(call: Call, config: Config, retokenized: Collection[str]) -> list[Call]:
    """The parts run side by side. The `retokenized` models read each sample in their own tokens."""
    parts, plain = [], Call(name=call.name, kind=call.kind, response=call.response)
    for model in reward_weights(config):
        if not config.models[model].path:
            raise InputError(
                f"models.{model}.reward_weight is set, and models.{model}.path is not."
            )
        stem = call.name if model == "reward" else f"{call.name}_{model}"
        score = {f"{stem}.model": "score"}
        infer = replace(plain, name=f"{stem}_inf", kind=Kind.INFER, model=model, writes=score)
        if model in retokenized:
            text = {f"{stem}.text": "tokens"}
            parts.append(replace(plain, name=f"{stem}_text", kind=Kind.RETOKENIZE, writes=text))
            infer = replace(infer, response=f"{stem}.text", uses_prompt=False)
        parts.append(infer)
    if config.reward.fn:
        score = {f"{call.name}.fn": "score"}
        parts.append(
            replace(plain, name=f"{call.name}_fn", kind=Kind.REWARD_FUNCTIONS, writes=score)
        )
    scores = [key for part in parts if part.kind is not Kind.RETOKENIZE for key in part.writes]
    return [*parts, replace(call, reads=tuple(scores), writes=dict.fromkeys(call.writes, "reward"))]
