"""Refuses a config that holds a secret, since the config is stored with the run."""

import re
from typing import Any

from conf.errors import InputError
from conf.secrets import held_in, is_secret, secrets

# NAME=VALUE in a shell line or an option.
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]*)=["']?([^\s`"']+)""")
# Narrower than the names that are redacted, since MAX_TOKEN_COUNT and ANSWER_KEY are settings.
_CREDENTIAL = re.compile(r"(TOKEN|SECRET|PASSW(OR)?D|JWT|(API|ACCESS|SECRET|PRIVATE)_?KEY)$", re.I)

# Narrower still, since a reward function's `stop_token` is a setting too.
_ARGUMENT = re.compile(
    r"reward\.kwargs\.(.*(key|secret|password)|((hf|api|auth|access)_)?token)$", re.I
)


def check_no_secret(values: Any, name: str = "") -> None:
    """Refuse settings that hold a secret of the environment, or that set one for the job."""
    if isinstance(values, dict):
        for inner, value in values.items():
            check_no_secret(str(inner))
            check_no_secret(value, f"{name}.{inner}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            check_no_secret(value, name)
    elif variable := held_in(str(values), secrets()) or _secret_set_by(name, str(values)):
        raise InputError(
            f"{name or 'A key'} holds the value of {variable}, and the config is saved in the run "
            "folder. Leave it out: jobs inherit your environment without it being written anywhere."
        )


def _secret_set_by(name: str, text: str) -> str | None:
    pairs = _ASSIGNMENT.findall(text) if "cluster." in name else []
    if "cluster.env." in name or _ARGUMENT.search(name):
        pairs += [(name.rpartition(".")[2], text.strip("'\""))]
    # A path may exist only on the nodes, `$` leaves the value to the shell, and `<` or `[` starts
    # a tokenizer's token.
    named = ((each, value) for each, value in pairs if _CREDENTIAL.search(each))
    return next(
        (each for each, value in named if is_secret(each, value) and value[0] not in "/~$<["), None
    )
