"""Write a checkpoint's models as transformers loads them. It needs no job, and little memory.

  python -m toolkit.export runs/first
  python -m toolkit.export runs/first step=best to=models/first

step=N|best         a kept step, or the one of checkpoint.keep_best. Unset: the newest.
to=DIR              writes DIR/actor, DIR/critic and so on. Unset: RUN_DIR/exports/step-N.
                    With LoRA these are merged, and DIR/actor-adapter is in PEFT's form.
dtype=NAME          float32 or bfloat16. Unset: that of the run's own export.
models.NAME.path=   where the model that the run began with is now, if it has moved.
json=true           print one JSON object.

Exit status: 0, or 2 if nothing was written.
"""

import json
import re
import signal
import sys
from pathlib import Path

from conf.errors import InputError, suggestion
from conf.schema import ELEMENT_BYTES
from toolkit.terminal import cli

# Each key's pattern, and that in words.
_KEYS = {
    "step": (r"[0-9]+|best", "a number or `best`"),
    "to": (r".+", "a folder"),
    "dtype": ("|".join(ELEMENT_BYTES), " or ".join(ELEMENT_BYTES)),
    "models.NAME.path": (r".+", "a folder"),
    "json": ("true|false", "true or false"),
}


def main(argv: list[str]) -> int:
    parser = cli.parser_for("export", __doc__)
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args(argv)
    keys, path = dict(map(_read_key, arguments.keys)), Path(arguments.run_dir)
    if path.parent.name == "checkpoints" and re.fullmatch(r"step-[0-9]+", path.name):
        keys, path = {"step": path.name.removeprefix("step-")} | keys, path.parent.parent

    from toolkit.campaign.folders import single_run
    from toolkit.lifecycle.exporting import export_checkpoint  # --help does without torch.

    run = single_run(str(path))
    models = {name.split(".")[1]: v for name, v in keys.items() if name.startswith("models.")}
    step, folders = export_checkpoint(
        run, keys.get("step"), keys.get("to"), dtype=keys.get("dtype"), moved_models=models
    )
    if keys.get("json") == "true":
        print(json.dumps({"step": step, "export": {each.name: str(each) for each in folders}}))
    else:
        print("\n".join(f"Exported step {step} to {each}" for each in folders))
    return 0


def _read_key(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if (listed := re.sub(r"^models\.\w+\.", "models.NAME.", name)) not in _KEYS:
        known = ", ".join(f"{each}=" for each in _KEYS)
        raise InputError(f"{text} is none of {known}.{suggestion(name, _KEYS)}")
    pattern, words = _KEYS[listed]
    if not re.fullmatch(pattern, value, re.DOTALL):
        raise InputError(f"{name}={value} must be {words}.")
    return name, value


if __name__ == "__main__":
    for each in (signal.SIGTERM, signal.SIGHUP):  # An exit removes the draft.
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    cli.run(main)
