"""Fetches data sets from the Hugging Face Hub into the cache, so that jobs need no network."""

from pathlib import Path
from typing import Any

from conf.errors import InputError
from conf.log import log
from runtime.data.cache import cached, digest
from runtime.data.entries import HubEntry

_PINNED = "entry.txt"


def fetch_split(key: str, entry: HubEntry, cache: Path) -> Path:
    """The split's folder, as `save_to_disk` writes it.

    It is fetched once. Later launches get the same rows, whatever has become of the Hub's copy.
    """

    def fill(folder: Path) -> None:
        log.info(f"fetching {entry}")
        dataset, fetched = _download(key, entry)
        dataset.save_to_disk(str(folder))
        (folder / _PINNED).write_text(str(fetched), encoding="utf-8")
        log.info(f"fetched {fetched}")

    return cached(cache / "datasets" / digest(str(entry)), fill)


def pinned_entry(folder: Path) -> str:
    """The entry that names the commit and the config of a fetched split."""
    return (folder / _PINNED).read_text(encoding="utf-8")


def _download(key: str, entry: HubEntry) -> tuple[Any, HubEntry]:
    """The split, and its pinned entry. From release 4, `datasets` runs no data set's script."""
    if Path(entry.name).is_dir():
        raise InputError(
            f"{key}={entry}: the `datasets` library would read the folder {entry.name} here, and "
            "not the Hub. Launch from another folder, or name that folder's files."
        )
    import datasets  # Slow to import.

    datasets.disable_progress_bars()
    try:
        builder = datasets.load_dataset_builder(entry.name, entry.config, revision=entry.revision)
        _check_found(key, entry, builder)
        builder.download_and_prepare()
        dataset = builder.as_dataset(entry.split)
    except InputError:
        raise
    except Exception as error:  # The library passes on the errors of its HTTP client and readers.
        raise InputError(f"{key}={entry} cannot be fetched: {_explain(entry, error)}") from None
    config = builder.config.name
    return dataset, HubEntry(
        name=entry.name, revision=builder.hash, config=config, split=entry.split
    )


def _check_found(key: str, entry: HubEntry, builder: Any) -> None:
    """Refuses an unknown split before any download, and another revision than the named one."""
    # Without the Hub, the library takes the newest copy in its own cache, which lists no files.
    files = builder.config.data_files
    if not files and not builder.hash.startswith(entry.revision or ""):
        raise ConnectionError(f"Without the Hub there is only the revision {builder.hash}.")
    splits, wanted = [*map(str, files or builder.info.splits)], entry.split.partition("[")[0]
    if wanted not in splits:
        raise InputError(f"{key}={entry}: there is no split {wanted}, only {', '.join(splits)}.")


def _explain(entry: HubEntry, error: Exception) -> str:
    """The library's message in one line, without its example in Python, and what to do."""
    from datasets.exceptions import DatasetGenerationError

    cause = error.__cause__ if isinstance(error, DatasetGenerationError) else None
    text = " ".join(str(cause or error).partition("Example of usage")[0].split()).rstrip(".!")
    if isinstance(error, FileNotFoundError):
        advice = "Check the name, and HF_TOKEN if the data set is private or gated."
    elif text.startswith("Instruction"):
        advice = "Choose a slice that has rows."
    elif text.startswith(("BuilderConfig", "Config name")):
        advice = f"Write hf:{entry.name}:CONFIG:SPLIT."
    elif isinstance(error, DatasetGenerationError | RuntimeError):  # Bad files, or a script.
        advice = "Download its data files, and name those."
    else:
        advice = "Launch where the Hub can be reached, or name a folder that save_to_disk wrote."
    return f"{text or type(error).__name__}. {advice}"
