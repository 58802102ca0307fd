"""The cache of calibrations, through which a finished run corrects the next plan of its job."""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from conf.convert import Bounds
from conf.errors import InputError
from conf.files import read_as, write_document
from conf.keys import Tag
from conf.schema import CacheKey, Config
from conf.site import cache_folder
from profiler import cache
from runtime.context import RunContext
from runtime.folder import RunFolder
from search.calibration import calibrate
from search.costs.profile import Profile
from search.estimate.problem import Calibration, Problem
from toolkit.run_folder.metrics import read_journal, since

# The first step pays for warming up. Of the others, only the newest count.
_MIN_STEPS, _RECENT_STEPS = 2, 20


def recall(config: Config) -> Calibration:
    """The calibration from this job's last run; an empty one if there is none."""
    if config.profile == "auto" and config.search.learn:
        with suppress(InputError):
            return read_as(_file(config), Calibration, Bounds(min=0))
    return Calibration()


def learn_from_run(run_dir: Path) -> None:
    """Stores the calibration of a run, unless that is too short or its files cannot be read."""
    with suppress(InputError, OSError, KeyError):
        folder = RunFolder(run_dir)
        config, profile = Config.load(folder.config), Profile.load(folder.profile)
        if is_comparable(config, profile):
            run = RunContext.open(folder, config)
            own = since(read_journal(folder.metrics), run.plan.predicted.after_step)
            if len(steps := own[1:][-_RECENT_STEPS:]) < _MIN_STEPS:
                return
            problem = Problem(
                config=config, graph=run.graph, specs=run.specs, profile=profile, data=run.rows
            )
            write_document(_file(config), asdict(calibrate(problem, run.plan, steps)))


def is_comparable(config: Config, profile: Profile) -> bool:
    """Whether a run's times may correct the profile's."""
    return config.search.learn and profile.source == "measured" and not config.runtime.count_tensors


def _file(config: Config) -> Path:
    """A job's file. Its plan, length, learning rates and seed do not count.

    Nor does its staleness, so that all settings of that are compared on the same lengths.
    """
    keys = CacheKey(config, Tag.HISTORY)
    sampling = "max_new_tokens min_new_tokens temperature top_k top_p samples_per_prompt"
    job = [
        cache.file_name(config),
        config.algorithm.get("name"),
        [*keys.take("models", "actor.path ref.path critic.path reward.path").values()],
        [*keys.take("data", "path max_prompt_tokens").values(), keys.take("reward", "fn")["fn"]],
        [*keys.take("train", "batch_size minibatches epochs").values()],
        keys.take("generation", sampling),
        keys.take("workload", "prompt_tokens response_tokens response_spread reward_seconds"),
        *keys.rest(),
    ]
    digest = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:16]
    return cache_folder(config.cache_dir) / "history" / f"{digest}.json"
