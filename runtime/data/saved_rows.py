"""Finds and reads the folders that `save_to_disk` of the `datasets` library writes."""

from collections.abc import Iterator
from pathlib import Path

from conf.errors import InputError
from runtime.data.cache import file_digest
from runtime.data.source import Found

_STATE, _SPLITS = "state.json", "dataset_dict.json"
_HELD_OUT = ("validation", "valid", "val", "dev", "eval", "test")


def is_split(folder: Path) -> bool:
    """Whether the folder is one split of a saved `DatasetDict`."""
    return (folder.parent / _SPLITS).is_file() and (folder / _STATE).is_file()


def find_dataset(key: str, folder: Path) -> Path:
    """The folder of a `Dataset`. Of a `DatasetDict`, that of the split which suits the key."""
    if (folder / _STATE).is_file():
        return folder
    splits = sorted(each.parent.name for each in folder.glob(f"*/{_STATE}"))
    if not (folder / _SPLITS).is_file() or not splits:
        raise InputError(
            f"{key}={folder} is a folder, and not one that save_to_disk wrote. Name a file, or "
            f"several as in '{folder}/train-*.parquet'."
        )
    suited = [each for each in splits if each in (_HELD_OUT if key == "eval.path" else ["train"])]
    if len(suited) != 1:
        raise InputError(
            f"{key}={folder} has the splits {', '.join(splits)}. Name one, as in "
            f"{folder / (suited or splits)[0]}."
        )
    return folder / suited[0]


def saved_digests(folder: Path) -> list[str]:
    """What identifies the rows. A later `map` leaves files of its own beside them."""
    shards = (each for each in folder.glob("*.arrow") if not each.name.startswith("cache-"))
    return [file_digest(each) for each in (folder / _STATE, *sorted(shards))]


def saved_rows(folder: Path) -> Iterator[Found]:
    # Both are slow to import.
    import datasets

    from runtime.data.parquet_rows import arrow_rows

    try:
        table = datasets.Dataset.load_from_disk(str(folder), keep_in_memory=False).data
    except Exception as error:  # The library passes on whatever a damaged file causes.
        reason = " ".join(str(error).split())
        raise InputError(f"{folder} cannot be read by load_from_disk: {reason}") from None
    yield from arrow_rows(folder, table.to_batches(max_chunksize=256))
