"""Turns `train.passes`, a run's length in passes over the data, into `train.steps`."""

import math
from dataclasses import replace

from conf.errors import InputError
from conf.schema import Config
from conf.site import cache_folder
from runtime.data.builtin import LETTERS, SYNTHETIC, SYNTHETIC_ROWS, letter_rows
from runtime.data.entries import hub_entry, read_entries
from runtime.data.files import find_files, read_rows
from runtime.data.order import RowOrder
from runtime.data.rows import Rows
from search.estimate.problem import DataLengths, WithHeldOut
from toolkit.inputs.hub_data import fetch_split


def with_steps(config: Config, order: RowOrder) -> Config:
    """The config with its passes as steps, rounded up. That is what a run stores."""
    if not config.train.passes:
        return config
    steps = round(config.train.passes * order.rows_per_pass / config.rows_per_step, 6)
    return replace(config, train=replace(config.train, steps=math.ceil(steps) or 1, passes=None))


def with_planned_steps(config: Config, data: DataLengths | None) -> Config:
    """`with_steps` for a plan. Without a tokenizer it has no `data`, and counts the files' rows."""
    if not config.train.passes:
        return config
    if isinstance(rows := data.data if isinstance(data, WithHeldOut) else data, Rows):
        return with_steps(config, rows.order)
    counts = [_count_rows(config, each) for each in read_entries("data.path", config.data.path)]
    order = RowOrder(counts, config.data.weights)
    if not order.rows_per_pass:
        raise InputError("train.passes needs rows to count. Set data.path, or else train.steps.")
    return with_steps(config, order)


def _count_rows(config: Config, entry: str) -> int:
    if entry in (SYNTHETIC, LETTERS):
        return SYNTHETIC_ROWS if entry == SYNTHETIC else len([*letter_rows()])
    if hub := hub_entry("data.path", entry):
        entry = str(fetch_split("data.path", hub, cache_folder(config.cache_dir)))
    return sum(1 for path in find_files("data.path", entry) for _ in read_rows(path, config.data))
