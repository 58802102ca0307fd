"""A secret reaches no stored config, report or log, however it is spelled."""

import json
import shlex
from urllib.parse import urlencode

import pytest

from conf.compose import compose
from conf.errors import InputError
from tests.support.launches import QUICK, launch, toolkit
from toolkit.launch import main

# Whatever escapes it, both ends stay as they are.
SECRETS = [r"front\slash-end", "front'single-end", "front'both\"quotes-end", "front\tü/ +%-end"]
LEAKING_REWARD = """
import json, os

def score(completions, **_):
    if os.path.exists(os.environ["STARTED"]):
        key = os.environ["JUDGE_API_KEY"]
        print(key, repr(key), json.dumps({"key": key}))
        raise KeyError(key)
    return [0.0] * len(completions)
"""


@pytest.mark.parametrize("secret", SECRETS[::2])
@pytest.mark.parametrize(
    "key",
    [
        "data.system_prompt=use {}",
        "+cluster.env.JUDGE=${{oc.env:JUDGE_API_KEY}}",
        "cluster.setup=[${{oc.env:JUDGE_API_KEY}}]",
        "train.steps={}",
    ],
)
def test_a_config_that_holds_a_secret_is_refused_without_showing_it(
    tmp_path, monkeypatch, secret, key
):
    monkeypatch.setenv("JUDGE_API_KEY", secret)
    with pytest.raises(InputError, match="value of JUDGE_API_KEY") as caught:
        main([*QUICK, key.format(secret), "dry_run=true", f"run_dir={tmp_path}"])
    assert "front" not in str(caught.value)


@pytest.mark.parametrize(
    "key", ["+cluster.env.HF_TOKEN=not-a-real-key", "cluster.setup=['export HF_TOKEN=not-a-real']"]
)
def test_a_secret_that_only_the_config_holds_is_refused(key):
    with pytest.raises(InputError, match="value of HF_TOKEN"):
        compose([key])


def test_a_reward_functions_argument_may_be_no_credential():
    for key in ("reward.kwargs.api_key=not-a-real-key", "reward.kwargs={hf_token:not-a-real-key}"):
        with pytest.raises(InputError, match="config is saved in the run folder"):
            compose([key])
    settings = {"stop_token": "end_of_answer", "answer_key": "final_answer"}
    assert compose([f"reward.kwargs={settings}"]).reward.kwargs == settings


def test_a_job_may_read_its_secrets_from_files():
    lines = ["export HF_TOKEN=$(cat ~/.token)", "export SSH_KEY=/only/on/nodes"]
    assert compose([f"cluster.setup={lines}"]).cluster.setup == lines


@pytest.mark.parametrize("secret", [*SECRETS, "front-first-line\nsecond-line-end"])
def test_an_error_shows_no_spelling_of_a_secret(monkeypatch, secret):
    monkeypatch.setenv("JUDGE_API_KEY", secret)
    nested = json.dumps({"message": repr(RuntimeError(repr(KeyError(secret))))})
    texts = [secret, repr(secret), repr(secret.encode()), json.dumps(secret), shlex.quote(secret)]
    for text in [*texts, urlencode({"key": secret}), nested, *secret.splitlines()]:
        said = str(InputError(text))
        assert "<JUDGE_API_KEY>" in said and "front" not in said and "end" not in said


def test_a_reward_that_prints_and_raises_its_secret_leaves_it_in_no_file(tmp_path):
    (reward := tmp_path / "reward.py").write_text(LEAKING_REWARD)
    run = tmp_path / "run"
    env = {"JUDGE_API_KEY": "s3cr3t\\'and\"more", "STARTED": str(run / "config.yaml")}
    keys = (*QUICK, "algorithm=remax", f"reward.fn={reward}:score", f"run_dir={run}")
    said = launch(*keys, status=1, env=env).said + toolkit("status", run, status=1).said
    assert "KeyError" in said and "<JUDGE_API_KEY>" in said and "s3cr3t" not in said
    assert not [
        path for path in run.rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()
    ]
