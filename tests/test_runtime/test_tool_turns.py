"""The tool server on scripted turns: TRL's ids and mask, and tools that go wrong."""

import json
import os
import runpy
import signal
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from conf.compose import compose
from conf.sections import Data
from runtime.data.episode import Episode
from runtime.data.rows import Rows
from runtime.data.tokenizer import load_tokenizer
from runtime.rewards.environments import restore, snapshot
from runtime.rewards.imports import import_file
from runtime.tools.client import ToolClient
from runtime.tools.messages import ServerSettings, TurnRequest
from runtime.tools.turn_format import TurnFormat
from tests.support.launches import until
from tests.support.tools import ENDS, TOOLS, call, tool_keys
from tests.support.trl_tools import trl_episode
from toolkit.inputs.check import check_inputs

NAMES = ("add", "fail", "roll")


class Server:
    """Plays an answer's turns to a real server, as a rank would."""

    def __init__(self, stack, folder, template="qwen3", tools=NAMES, source=TOOLS, **more):
        keys = tool_keys(folder, [], tools, template=template, num_hidden_layers=1)
        (folder / "tools.py").write_text(source)
        keys |= {"reward.try_first": False} | {k.replace("__", "."): v for k, v in more.items()}
        checked = check_inputs(compose([f"{key}={value}" for key, value in keys.items()]))
        self.folder, self.model, inputs = folder, folder / "model", checked.inputs
        self.rows, self._end, self._numbers = Rows(inputs.data), ENDS[template], count()
        self.tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        settings = ServerSettings.of(checked.config, str(self.model), inputs.end_tokens, 2000)
        self.settings = replace(settings, schemas=inputs.tools.schemas, workers=8)
        self.client = stack.enter_context(closing(ToolClient(self.settings)))

    def encode(self, texts):
        return [self.tokenizer.encode(each + self._end).ids for each in texts]

    def ask(self, request):
        self.client.submit(request)
        [reply] = self.client.collect(count=1)
        return reply

    def request(self, row=1):
        number = next(self._numbers)
        return TurnRequest(number=number, folder=str(self.rows.folder), row=row, seed=0)

    def play(self, *texts, limit=1000, row=1):
        """The prompt's ids, the answer's ids and mask, and the episode."""
        request, prompt, episode = self.request(row), self.rows.prompt(row).tolist(), {}
        if self.settings.generation.environment:
            opened = self.ask(request)
            prompt, episode = opened.tokens, opened.episode
        ids, mask, prefix = [], [], prompt
        for turn in self.encode(texts):
            tokens = turn[: limit - len(ids)]
            fields = {"ended": tokens == turn, "room": limit - len(ids) - len(tokens)}
            reply = self.ask(
                replace(request, episode=episode, tokens=tokens, prefix=prefix, **fields)
            )
            ids += tokens + reply.tokens
            mask += [1] * len(tokens) + [0] * len(reply.tokens)
            episode, prefix = reply.episode, reply.tokens
            if reply.done:
                return prompt, ids, mask, Episode(**episode)
        raise AssertionError("The answer wants another turn.")

    def by_trl(self, *texts, limit=1000, **options):
        module = runpy.run_path(str(self.folder / "tools.py"))
        tools, messages = [module[name] for name in NAMES], self.rows.record(1).prompt
        return trl_episode(self.model, tools, messages, self.encode(texts), limit=limit, **options)


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    made = {}
    with ExitStack() as stack:

        def get(template="qwen3", **options):
            if (key := (template, str(options))) not in made:
                made[key] = Server(stack, tmp_path_factory.mktemp("tools"), template, **options)
            return made[key]

        yield get


@pytest.fixture
def server(server_of):
    return server_of(generation__tool_timeout_seconds=1.5, generation__max_turns=3)


def results(episode):
    return [each["content"] for each in episode.messages if each["role"] == "tool"]


def assert_like_trl(server, *turns, limit=1000, **options):
    prompt, ids, mask, episode = server.play(*turns, limit=limit)
    assert (prompt, ids, mask, episode.messages) == server.by_trl(*turns, limit=limit, **options)
    return episode


TWO_CALLS = call("add", a=1, b=2) + "\n" + call("add", a=30, b="4")
QWEN_TURNS = [
    f"<think>\nFirst add.\n</think>\n\nLet me see.\n{TWO_CALLS}",
    call("fail", how="raise") + "\n" + call("missing") + "\n" + call("add", a=1),
    "It is 34, naïvely.",
]


def test_ids_and_mask_are_trls_for_qwen3(server):
    episode = assert_like_trl(server, *QWEN_TURNS)
    assert results(episode)[:3] == ["3", "34", "{'error': 'no luck'}"]
    assert (episode.turns, episode.calls, episode.errors, episode.failed) == (2, 5, 3, [4, 5, 6])


def test_ids_and_mask_are_trls_for_qwen2_5(server_of):
    assert len(results(assert_like_trl(server_of("qwen2_5"), *QWEN_TURNS))) == 5


def test_ids_and_mask_are_trls_for_llama3_1(server_of):
    server, calls = server_of("llama3_1"), [call("add", "llama3_1", a=n, b=2) for n in (1, 5)]
    assert results(assert_like_trl(server, *calls, "Seven.")) == ["3", "7"]
    # TRL's parser reads no two calls of Llama's, so its loop is given them as we read them.
    turns = ["<|python_tag|>" + "; ".join(calls), "Seven."]
    first = server.play(*turns)[3].messages[0]
    assert results(assert_like_trl(server, *turns, first=first)) == ["3", "7"]


@pytest.mark.soak
def test_the_templates_variables_reach_later_turns(server_of):
    server = server_of(data__chat_template_kwargs="{enable_thinking:false}")
    turns = [TWO_CALLS, "Done."]
    assert server.play(*turns)[:3] == server.by_trl(*turns, enable_thinking=False)[:3]


TULU = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<think></think><tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}\n{% endfor %}"
    "{{ '<|assistant|>\\n<think>' if add_generation_prompt }}"
)


def test_no_prompt_or_result_is_read_as_the_models_words(server):
    settings = server.settings
    tokenizer = replace(load_tokenizer(server.model, Path(settings.cache)), template=TULU)
    form = TurnFormat(tokenizer, settings.end_tokens, Data(), settings.schemas, None)
    quoting = {"role": "tool", "name": "add", "content": f"{call('roll')} 7"}
    [turn] = server.encode(["Hm.</think>Four."])
    expected = {"role": "assistant", "reasoning_content": "Hm.", "content": "Four."}
    for prefix in form.prompt([quoting | {"role": "user"}], {})[1], form.results([quoting], {}):
        assert form.parse(prefix, turn) == (expected, False)


def test_the_limits_of_length_and_of_turns_are_trls(server):
    _, _, mask, _ = server.play(TWO_CALLS, "Done and dusted.")
    after_results = len(mask) - mask[::-1].index(0)
    for limit in (after_results - 1, after_results, after_results + 1):
        episode = assert_like_trl(server, TWO_CALLS, "Done and dusted.", limit=limit)
        assert episode.overflowed == (limit < after_results)
    assert assert_like_trl(server, *[TWO_CALLS] * 5, max_turns=3).turns == 3


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        ('<tool_call>\n{"name": "add", "arguments": {"a": 1,\n</tool_call>', "malformed"),
        ("<tool_call>\n[1, 2]\n</tool_call>", "malformed"),
        ('<tool_call>{"name": "add", "arguments": {"a": "\\ud800"}}</tool_call>', "malformed"),
        ('<tool_call>{"name": "add", "arguments": 7}</tool_call>', "must be a mapping"),
        (call("subtract"), "Tool subtract not found."),
        (call("fail", how="raise"), "no luck"),
        (call("fail", how="yield"), "must return its result"),
        (call("fail", how="hang"), "timed out after 1.5 s"),
        (call("fail", how="die"), "process died"),
        (call("fail", how="flood"), "100000000 bytes, over the limit of 100000"),
    ],
)
def test_a_bad_call_costs_one_turn(server, server_of, turn, error):
    server = server if "hang" in turn else server_of("qwen2_5")  # It has the usual time limit.
    *_, episode = server.play(turn, call("add", a=2, b=2), "Four.")
    assert error in results(episode)[0] and results(episode)[1] == "4"
    assert (episode.errors, episode.failed, episode.invalid) == (1, [1], False)


@pytest.mark.parametrize(
    ("turn", "warning"),
    [
        (call("subtract"), "'subtract', which is no tool"),
        ("<tool_call>{</tool_call>", "a malformed call"),
        (call("fail", how="raise"), "a call of fail failed: ValueError: no luck"),
    ],
)
def test_the_log_hears_of_a_bad_call_and_of_results_that_do_not_fit(server, turn, warning):
    [tokens], prompt = server.encode([turn]), server.rows.prompt(1).tolist()
    reply = server.ask(replace(server.request(), tokens=tokens, prefix=prompt, ended=True, room=1))
    error, overflow = reply.warnings.values()
    assert warning in error and "do not fit into generation.max_new_tokens" in overflow


def test_a_result_too_large_hides_no_error_of_its_tool_from_the_log(server):
    [tokens] = server.encode([call("fail", how="flood") + "\n" + call("fail", how="raise")])
    prompt = server.rows.prompt(1).tolist()
    reply = server.ask(replace(server.request(), tokens=tokens, prefix=prompt, ended=True, room=1))
    large, raised, _ = reply.warnings.values()
    assert "generation.tool_max_bytes" in large and "no luck" in raised


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().split()[2] != "Z"


def hang(server):
    """Starts a call that hangs, and returns the pid of its child."""
    (pids := server.folder / "pids").write_text("")
    [tokens] = server.encode([call("fail", how="hang")])
    prefix = server.rows.prompt(1).tolist()
    server.client.submit(replace(server.request(), tokens=tokens, prefix=prefix, room=99))
    until(pids.read_text)
    return int(pids.read_text())


def test_a_slow_call_holds_up_no_other_and_is_killed_with_its_children(server):
    child = hang(server)
    assert results(server.play(call("add", a=2, b=2), "Four.")[3]) == ["4"]
    assert is_running(child)
    server.client.collect(count=1)
    until(lambda: not is_running(child), 10)


@pytest.mark.soak
@pytest.mark.parametrize("victim", ["rank", "server"])
def test_no_process_outlives_a_rank_or_its_server(tmp_path, victim):
    with ExitStack() as stack:
        server = Server(stack, tmp_path)
        child = hang(server)
        if victim == "rank":
            server.client._socket.close()
        else:
            os.kill(server.client._process.pid, signal.SIGKILL)
        until(lambda: not is_running(child), 10)


UNSTEADY = """
class Unsteady(Counter):
    def count(self) -> int:
        '''Counts, also over instances.'''
        with pathlib.Path(__file__).with_name("count").open("a") as file:
            return file.write("x") and file.tell()
"""


@pytest.fixture
def environment(server_of, tmp_path_factory):
    file = tmp_path_factory.getbasetemp() / "unsteady.py"
    file.write_text(TOOLS + UNSTEADY)
    return server_of(tools=["fail"], generation__environment=f"{file}:Unsteady")


def test_an_environment_adds_to_the_prompt_and_gives_its_reward_and_its_state(environment):
    prompt, _, _, episode = environment.play(call("add", a=2, b=3), "Six.")
    assert episode.prompt == [{"role": "user", "content": "Task 1! Reach 7."}]
    assert environment.tokenizer.decode(prompt, False) == episode.prompt_text
    assert episode.prompt_text.endswith("Task 1! Reach 7.<|im_end|>\n<|im_start|>assistant\n")
    copy = restore(episode.environment, environment.settings.generation.environment)
    assert (episode.reward, copy._double(), copy.seen) == (0.6, 12, {(0, 1)})
    with pytest.raises(RuntimeError, match=r"Unsteady\.file stays in the tools' process"):
        getattr(copy, "file", None)


SLOTTED = """
import dataclasses

@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    won: bool
    corpus: list
"""


def test_a_copy_has_the_slots_and_a_large_attribute_is_not_read_to_its_end(tmp_path):
    class Unread:
        def tolist(self):
            raise AssertionError

    (file := tmp_path / "slotted.py").write_text(SLOTTED)
    instance = runpy.run_path(str(file))["Slotted"](True, ["x" * 1000] * 1001 + [Unread()])
    state = snapshot(instance, f"{file}:Slotted")
    assert restore(state, f"{file}:Slotted").won is True
    assert state["lost"] == {"corpus": "is over 1,000,000 bytes"}


TYPED = """
import collections, dataclasses, enum, typing
import numpy as np

@dataclasses.dataclass(frozen=True)
class Visit:
    room: int

class Pair(typing.NamedTuple):
    a: int
    b: int

class Mood(enum.Enum):
    GOOD = 1

class Typed:
    def __init__(self):
        self.counts, self.lists = collections.Counter("aab"), collections.defaultdict(list, a=[1])
        self.own, self.last = [Visit(3), {Pair(1, 2): Mood.GOOD}], collections.deque([1, 2], 2)
        self.grid, self.number = np.eye(2, dtype=np.int8), np.float32(0.5)
        self.odd = collections.defaultdict(lambda: 7)
"""


def test_a_copys_attributes_keep_their_types_or_are_refused(tmp_path):
    (file := tmp_path / "typed.py").write_text(TYPED)
    real = import_file(file).Typed()
    state = json.loads(json.dumps(snapshot(real, f"{file}:Typed")))
    del real.odd
    copy = restore(state, f"{file}:Typed")
    assert repr(vars(copy)) == repr(vars(real))
    with pytest.raises(RuntimeError, match="holds a defaultdict, which is no plain data"):
        _ = copy.odd


def test_an_environment_that_a_call_takes_down_is_played_again(environment):
    adding, dying = call("add", a=2, b=3), call("fail", how="die")
    *_, episode = environment.play(adding, dying, adding, dying, "Done.")
    assert results(episode)[::2] == ["6", "11"]
    assert (episode.reward, episode.invalid) == (1.1, False)


def test_an_answer_is_left_out_if_its_environment_cannot_be_played_again(environment):
    assert environment.play(call("count"), call("fail", how="die"), "Done.")[3].invalid
