"""What a launch says of tools before any job, and a launch with tools that is killed."""

import json
import os
import signal
from contextlib import suppress

import pytest

from conf.compose import compose
from conf.errors import InputError
from runtime.data.episode import Episode
from runtime.data.rows import Rows
from runtime.rewards.retokenize import Retokenizer
from tests.support.data import save_rows
from tests.support.launches import launch, launching, lines, processes, until
from tests.support.tools import TOOLS, call, save_tool_tokenizer, tool_keys
from toolkit.inputs.check import check_inputs

soak = pytest.mark.soak
OTHERS = """
def bare(a):
    return a

class Broken(Counter):
    def reset(self, **row):
        raise KeyError("level")

class Needy(Counter):
    def __init__(self, level):
        self.level = level

class Slow(Counter):
    def reset(self):
        __import__("time").sleep(60)

bound = __import__("functools").partial(add, b=1)

def stream():
    yield "a"

class Streaming(Counter):
    async def stream(self):
        yield "a"

class Empty:
    pass

class Silent:
    def reset(self):
        return "Say something."
"""


@pytest.fixture
def check(tmp_path):
    keys = tool_keys(tmp_path, [], num_hidden_layers=1)
    (tmp_path / "tools.py").write_text(TOOLS + OTHERS)

    def run(*more):
        given = [*(f"{key}={value}" for key, value in keys.items()), *more]
        return check_inputs(
            compose([each.replace("FILE", f"{tmp_path}/tools.py") for each in given])
        )

    return run


ENVIRONMENT = "generation.tools=[] generation.environment=FILE:"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("generation.tools=[add]", "generation.tools: add must be FILE.py:NAME"),
        ("generation.tools=FILE:add", "is a list, in brackets"),
        ("generation.tools=FILE:add,FILE:roll", "is a list, in brackets"),
        ("generation.tools=[none.py:add]", "there is no file .*none.py"),
        ("generation.tools=[FILE:ad]", "has no ad, only .*add"),
        ("generation.tools=[FILE:Counter]", "Counter is no function"),
        ("generation.environment=FILE:Counter", "two tools are named add"),
        ("generation.environment=FILE:add", "is no class with reset"),
        (f"{ENVIRONMENT}Counter generation.slices=2", "no checkpoint can keep the state"),
        ("data.path=synthetic workload.prompt_tokens=4", "prompts that are not synthetic"),
        ("data.chat_template=plain", "form of a tool call is unknown"),
        *(
            pytest.param(*each, marks=soak)
            for each in [
                ("generation.tools=[FILE:bare]", "bare needs type hints and a Google docstring"),
                (f"{ENVIRONMENT}Broken", r"reset\(\) of .*Broken failed on rows.jsonl line 1: Key"),
                (f"{ENVIRONMENT}Silent reward.fn=null", r"needs a reward.* get_reward\(\)"),
                ("generation.tools=[FILE:stream]", "stream yields, and must return"),
                (f"{ENVIRONMENT}Streaming", "stream yields, .* starts with _ is no tool"),
                (f"{ENVIRONMENT}Empty", "needs a method reset"),
                (f"{ENVIRONMENT}Needy", "no arguments: .*'level'. Write a subclass"),
                (f"{ENVIRONMENT}Slow generation.tool_timeout_seconds=3", "than generation.tool_ti"),
                ("generation.tools=[FILE:bound]", "no function. Write one that calls it"),
                ("workload.tool_seconds=10 workload.longest_tool_seconds=5", "below the mean"),
                ("reward.fn=FILE:doubled", "argument environments.* Set generation.environment"),
            ]
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(check, keys, message):
    with pytest.raises(InputError, match=message):
        check(*keys.split())


@soak
def test_a_file_of_tools_may_import_transformers(check, tmp_path):
    (tmp_path / "tools.py").write_text("import transformers" + TOOLS)
    assert len(check().inputs.tools.schemas) == 2


@soak
def test_a_models_own_response_template_gives_its_form(check, tmp_path):
    from trl.chat_template_utils import llama3_template, qwen3_5_template

    save_tool_tokenizer(tmp_path / "model", "qwen3_coder")
    with pytest.raises(InputError, match="form of a tool call is unknown"):
        check()
    save_tool_tokenizer(tmp_path / "model", "qwen3_coder", response_template=llama3_template)
    with pytest.raises(InputError, match="response_template does not read a tool call back"):
        check()
    save_tool_tokenizer(tmp_path / "model", "qwen3_coder", response_template=qwen3_5_template)
    assert [each["function"]["name"] for each in check().inputs.tools.schemas] == ["add", "roll"]


@soak
def test_an_environment_may_give_the_whole_prompt_to_any_chat_model(check, tmp_path):
    data = save_rows(tmp_path / "levels.jsonl", [{"level": 1}, {"level": 2}])
    checked = check(*f"{ENVIRONMENT}Silent data.path={data} data.chat_template=plain".split())
    assert Rows(checked.inputs.data).record(1).prompt == [{"role": "user", "content": ""}]
    assert checked.inputs.tools.observation_tokens > 0


@soak
def test_a_reward_model_reads_the_whole_conversation(check, tmp_path):
    checked = check(f"models.reward.path={tmp_path}/model", "models.reward.random_weights=true")
    reader = Retokenizer(checked.config.data, checked.inputs, "reward", "actor", tmp_path / "cache")
    calls = [{"type": "function", "function": {"name": "roll", "arguments": {}}}]
    turns = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "name": "roll", "content": "xxx"},
        {"role": "assistant", "content": "Three."},
    ]
    text = reader.render_turns(Rows(checked.inputs.data).record(0), Episode(messages=turns))
    assert all(each in text for each in (call("roll"), "<tool_response>\nxxx", "Three.", "Rolls."))


@soak
@pytest.mark.parametrize(
    "more",
    ["generation.slices=3 generation.lag=1", f"{ENVIRONMENT}Counter generation.lag=1"],
    ids=["tools in slices", "an environment with a lag"],
)
def test_a_killed_run_resumes_to_the_same_samples(tmp_path, more):
    keys = tool_keys(tmp_path, [call("add", a=1, b=2), " yes", " no", " so"], ["add"])
    keys |= {"train.steps": 8, "cluster.devices_per_node": 2, "profile": "datasheet"}
    given = [f"{key}={value}" for key, value in keys.items()]
    given += more.replace("FILE", f"{tmp_path}/tools.py").split()
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    launch(*given, f"run_dir={whole}")
    (tmp_path / "TOOL_DELAYS").write_text("0.4")
    with launching(*given, f"run_dir={killed}", env={"VICTIM": str(killed)}) as launcher:
        until((killed / "checkpoints/step-2").exists)
        launcher.kill()
        for pid in processes("VICTIM", killed):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    assert len(lines(killed / "metrics.jsonl")) < 8
    source = (tmp_path / "tools.py").read_text()
    (tmp_path / "tools.py").write_text(source.replace("Adds.", "Sums."))
    assert "describe the tool add otherwise" in launch("--resume", killed, status=2).said
    (tmp_path / "tools.py").write_text(source + "\n")
    said = launch("--resume", killed).said.partition("resumed from")[0]
    assert "tools.py has changed" in said and "tools' results are kept" in said
    assert lines(killed / "samples.jsonl") == lines(whole / "samples.jsonl")
    assert '"role": "tool"' in json.dumps(lines(whole / "samples.jsonl")[-12:])


@soak
def test_a_tool_that_takes_its_time_is_no_hang(tmp_path):
    keys = tool_keys(tmp_path, [call("fail", how="hang")], ["fail"], end=1)
    keys |= {"train.steps": 2, "profile": "datasheet", "generation.max_turns": 1}
    keys |= {"generation.tool_timeout_seconds": 12, "generation.max_new_tokens": 3}
    keys |= {"watchdog.least_seconds": 6, "watchdog.slow_factor": 0.1, "watchdog.silent_seconds": 8}
    said = launch(*(f"{k}={v}" for k, v in keys.items()), f"run_dir={tmp_path}/run").said
    assert "timed out after 12 s" in said and "were expected" not in said
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["longest_tool_seconds"] > 12
