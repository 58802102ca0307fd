import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from conf.errors import InputError
from runtime.data.tokenizer import load_tokenizer
from runtime.folder import RunFolder
from runtime.rewards import builtin
from runtime.rewards.process import RewardError
from tests.support.data import END, TEMPLATE, Workspace, chat, save_model, save_rows
from tests.support.rewards import pool_of, retokenizer_of

FUNCTIONS = """
import asyncio, json, os, random, signal, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).parent

def record(**arguments):
    print("noise", flush=True)
    os.write(1, b"more noise")
    arguments["trainer_state"] = vars(arguments["trainer_state"])
    del arguments["log_metric"], arguments["log_extra"]
    arguments |= {"environment": dict(os.environ), "torch": "torch" in sys.modules}
    (HERE / "seen.json").write_text(json.dumps(arguments))
    return [0] * len(arguments["completions"])

def literal(completions):
    return [None if each == "none" else float(each) for each in completions]

def length(completions, **columns):
    return [len(each) for each in completions]

async def awaited(completions, answer):
    await asyncio.sleep(0)
    return [c == a for c, a in zip(completions, answer)]

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": solution_str == ground_truth, "index": extra_info["index"], "pred": "text"}

async def compute_later(solution_str, ground_truth, **rest):
    return solution_str == ground_truth

def compute_many(data_sources, solution_strs, ground_truths, extra_infos):
    return [s == g for s, g in zip(solution_strs, ground_truths)]

def relative(completions):
    return [len(each) / sum(map(len, completions)) + random.random() for each in completions]

def obey(completions):
    for each in completions:
        if each == "raise":
            raise KeyError("no such thing")
        if each == "exit":
            os._exit(3)
        if each == "hang":
            child = subprocess.Popen(["sleep", "600"])
            (HERE / "draft").write_text(f"{os.getpid()} {child.pid}")
            (HERE / "draft").rename(HERE / "pids")
            sum(range(10**15))  # Holds the interpreter's lock.
        if each == "term":
            os.kill(os.getpid(), signal.SIGTERM)
    return [1] * len(completions)

def alarmed(completions):
    def ring(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    try:
        time.sleep(600)
    except TimeoutError:
        return [7] * len(completions)

def only_alone(completions):
    assert len(completions) == 1
    return [1]

def short(completions):
    return []

def words(completions):
    return ["1"] * len(completions)

def positional(a, b):
    pass

def by_task(completions, task, wanted="a"):
    return [float(c) if t == wanted else None for c, t in zip(completions, task)]

def by_other_task(completions, task):
    return by_task(completions, task, "b")

def scheduled(completions, **kwargs):
    state = kwargs["trainer_state"]
    kwargs["log_metric"]("letters", len(completions[0]))
    kwargs["log_extra"]("upper", [each.upper() for each in completions])
    return [1 + state.global_step / state.max_steps] * len(completions)

def turns(solution_str, extra_info, **rest):
    return extra_info["num_turns"] + len(extra_info["rollout_reward_scores"])

def many_turns(solution_strs, extra_infos, **rest):
    return [each["num_turns"] for each in extra_infos]

def with_defaults(solution_str, ground_truth, level, score=1.0):
    return score * level * (solution_str == ground_truth)

def passed_on(data_source, solution_str, ground_truth, extra_info, **kwargs):
    return with_defaults(solution_str, ground_truth, extra_info["level"], **kwargs)

def counted(completions, **columns):
    with (HERE / "calls").open("a") as file:
        file.write(f"{len(completions)}\\n")
    return [None] * len(completions)

def wants_level(completions, **columns):
    return columns["level"]

def forking(solution_str):
    if not (child := os.fork()):
        if solution_str == "exit":
            sys.exit(5)
        assert solution_str != "raise"
        return -1
    return len(solution_str) + 10 * os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

async def forking_later(solution_str):
    return forking(solution_str)

def orphaning(completions):
    if completions == ["die"]:
        time.sleep(600) if not os.fork() else os._exit(3)
    return [1] * len(completions)

def needs_label(completions, label):
    pass
"""
DATA = [{"prompt": f"Q{n}", "Answer": str(n)} for n in range(4)]


@pytest.fixture
def space(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return Workspace(tmp_path)


def check(space, *names, data=DATA, **keys):
    built_in = ("gsm8k", "math", "regex:", "classifier:")
    specs = [n if n.startswith(built_in) else f"{space.folder}/rewards.py:{n}" for n in names]
    return space.check("grpo", data, reward__fn=specs, **keys)


def tokens(space, texts):
    encoded = load_tokenizer(space.model, space.folder / "cache").encode(texts)
    return [np.array([*each, END]) for each in encoded]


@contextmanager
def scorer(space, *names, **keys):
    checked = check(space, *names, **keys)
    with closing(pool_of(checked.config, checked.inputs)) as pool:
        data = checked.inputs.data
        yield lambda rows, texts, *rest: pool.score(data, rows, tokens(space, texts), *rest)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_their_end(space):
    def gone(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            return True

    wait_until(lambda: all(map(gone, (space.folder / "pids").read_text().split())))


def test_a_function_gets_trls_arguments_and_nothing_of_mpi(space, monkeypatch, capfd):
    for name in ("PMI_RANK", "OMPI_COMM_WORLD_SIZE", "RANK", "MY_TOKEN"):
        monkeypatch.setenv(name, "1")
    with scorer(space, "record", data=[*DATA, {"prompt": "Q", "tags": [1]}]) as score:
        score([2, 2], ["yes", ""])
    seen = json.loads((space.folder / "seen.json").read_text())
    assert (seen["prompts"], seen["completions"]) == (["Q2", "Q2"], ["yes", ""])
    assert seen["completion_ids"] == [each.tolist() for each in tokens(space, ["yes", ""])]
    assert (seen["answer"], seen["Answer"], seen["tags"]) == (["2"] * 2, ["2"] * 2, [None] * 2)
    assert not {"PMI_RANK", "OMPI_COMM_WORLD_SIZE", "RANK"} & seen["environment"].keys()
    assert "MY_TOKEN" in seen["environment"] and not seen["torch"]
    printed = capfd.readouterr()
    assert "more noise" in printed.err and not printed.out


def test_chat_prompts_and_their_answers_come_as_messages(space):
    with scorer(space, "record", data=[{"prompt": chat("Q")}]) as score:
        score([0], ["yes"])
    seen = json.loads((space.folder / "seen.json").read_text())
    assert (seen["prompts"], seen["completions"]) == ([chat("Q")], [chat("Q", "yes")[1:]])


def test_verls_forms_get_the_ground_truth(space):
    row = {"data_source": "s", "reward_model": {"ground_truth": "5"}, "extra_info": {"index": 9}}
    names = ("compute_score", "compute_later", "compute_many", "gsm8k")
    with scorer(space, *names, data=[{"prompt": chat("Q"), **row}]) as score:
        scores, metrics = score([0, 0], ["5", "6"])
    assert scores.tolist() == [4, 0]
    assert metrics["reward/compute_score/index"] == (18, 2)


def test_a_missing_ground_truth_is_pointed_out(space, capsys):
    check(space, "compute_later", data=["Q"])
    assert "gets ground_truth=None" in capsys.readouterr().err


def test_functions_add_up_by_their_weights(space):
    names, weights = ("length", "awaited", r"regex:^\d$", "regex:x"), [0.5, 10, 100, -1000]
    with scorer(space, *names, reward__weights=weights) as score:
        scores, metrics = score([0, 1, 1], ["x0", "1", "2"])
    assert scores.tolist() == [-999, 110.5, 100.5]
    assert (metrics["reward/length"], metrics["reward/regex_2"]) == ((4, 3), (1, 3))


TASKS = [{"prompt": "Q", "task": task} for task in "abc"]


def test_none_leaves_out_a_function_and_only_none_from_all_leaves_out_the_sample(space):
    with scorer(space, "by_task", "by_other_task", data=TASKS, reward__weights=[1, 10]) as score:
        scores, metrics = score([0, 1, 2, 0], ["1", "2", "3", "inf"])
    np.testing.assert_array_equal(scores, [1, 20, np.nan, np.nan])
    assert (metrics["reward_invalid_share"], metrics["reward_none_share"]) == ((2, 4), (5, 8))


def test_beside_a_reward_model_none_from_all_functions_adds_nothing(space):
    model = save_model(space.folder / "rm", scores=True)
    with scorer(space, "by_task", data=TASKS, models__reward__path=model) as score:
        assert score([0, 1], ["3", "3"])[0].tolist() == [3, 0]


def test_rows_without_a_ground_truth_are_left_to_the_other_functions(space):
    data = [{"prompt": "Q", "task": "a"}, {"prompt": "Q", "task": "b", "answer": 2}]
    with scorer(space, "gsm8k", "by_task", data=data) as score:
        assert score([0, 1, 1], ["5", "5", "2"])[0].tolist() == [5, 0, 1]


def test_by_the_strict_rule_a_sample_needs_a_finite_score_from_every_function(space):
    keys = {"reward__weights": [0, 1], "reward__on_none": "invalid"}
    with scorer(space, "length", "literal", **keys) as score:
        scores, metrics = score([0] * 7, ["1", "none", "nan", "inf", "-inf", "1e39", "0.5"])
    np.testing.assert_array_equal(scores, [1, *[np.nan] * 5, 0.5])
    assert (metrics["reward_invalid_share"], metrics["reward_failed_share"]) == ((5, 7), (0, 7))


def test_a_function_may_read_the_trainers_state_and_log(space):
    with scorer(space, "scheduled", train__steps=8) as score:
        assert score([0], ["a"])[0].tolist() == [1]
        extras = [{}, {}, {}]
        scores, metrics = score([0, 0, 1], ["a", "b", "cde"], 2, extras)
    assert scores.tolist() == [1.25] * 3 and metrics["reward/scheduled/letters"] == (4, 2)
    assert [each["upper"] for each in extras] == ["A", "B", "CDE"]


def test_the_trainers_state_has_the_fields_of_transformers(space):
    from transformers import TrainerState

    with scorer(space, "record", train__batch_size=2) as score:
        score([0], ["a"], 3)
    state = json.loads((space.folder / "seen.json").read_text())["trainer_state"]
    assert state.keys() == vars(TrainerState()).keys()
    assert (state["global_step"], state["epoch"]) == (3, 1.5)


def test_verls_extra_info_counts_the_turns(space):
    data = [*DATA, {"prompt": "Q", "extra_info": {"index": 1}}]
    with scorer(space, "turns", "many_turns", data=data) as score:
        assert score([0, 4], ["a", "a"])[0].tolist() == [4, 4]


@pytest.mark.parametrize("name", ["with_defaults", "passed_on"])
def test_in_verls_form_columns_fill_only_required_parameters(space, name):
    with scorer(
        space, name, data=[{"prompt": "Q", "answer": "5", "level": 2, "score": 7}]
    ) as score:
        assert score([0], ["5"])[0].tolist() == [2]


@pytest.mark.parametrize("name", ["forking", "forking_later"])
def test_a_forked_child_ends_where_it_leaves_the_function_and_never_answers(space, name):
    with scorer(space, name) as score:
        scores, _ = score([0, 0, 1, 2, 3], ["a", "exit", "abc", "raise", "ab"])
    assert scores.tolist() == [1, 54, 3, 15, 2]


def test_a_forked_child_does_not_hide_that_the_worker_died(space):
    with scorer(space, "orphaning") as score, pytest.raises(RewardError, match="exit status 3"):
        score([0], ["die"])


def test_each_function_is_called_once_before_any_job(space):
    check(space, "counted", "length")
    check(space, "counted", reward__try_first=False)
    assert (space.folder / "calls").read_text() == "8\n"


def test_a_function_that_fails_its_trial_is_refused_unless_failures_are_skipped(space, capsys):
    message = r"(?s)wants_level failed .* rows.jsonl line 1: KeyError: 'level'.*try_first=false"
    with pytest.raises(InputError, match=message):
        check(space, "wants_level")
    check(space, "wants_level", reward__on_error="skip")
    assert "KeyError: 'level'" in capsys.readouterr().err


def test_a_function_is_also_tried_on_the_held_out_data(space):
    held_out = save_rows(space.folder / "held.jsonl", ["Q"])
    with pytest.raises(InputError, match=r"held\.jsonl line 1: KeyError: 'level'"):
        check(space, "wants_level", data=[{"prompt": "Q", "level": 1}], eval__path=held_out)


def test_an_answer_that_takes_too_long_to_compare_is_wrong_and_the_run_goes_on(space, capfd):
    keys = {"reward__timeout_seconds": 1, "reward__try_first": False}
    with scorer(space, "math", **keys) as score:
        assert score([1, 1], ["1", r"\boxed{9^{9^{9^{9^9}}}}"])[0].tolist() == [1, 0]
    assert "counts as wrong" in capfd.readouterr().err


def test_changes_in_scoring_are_told_only_where_they_apply(space):
    from toolkit.inputs.first_release import scoring_changes

    def changes(*names, **keys):
        checked = check(space, *names, data=[{**DATA[1], "level": 2, "score": 7}], **keys)
        return " ".join(scoring_changes(checked.config, checked.inputs))

    assert not changes("length")
    assert "no longer gets the columns score:" in changes("with_defaults")
    told = changes("gsm8k", "length", reward__on_none="invalid")
    assert "gsm8k now reads" in told and "reward.on_none=leave_out" in told
    model = save_model(space.folder / "rm", scores=True)
    assert "reward model's score is now read" in changes(models__reward__path=model)


def test_scores_do_not_depend_on_the_number_of_workers(space):
    rows, texts = [n // 3 for n in range(12)], ["a" * (n + 1) for n in range(12)]
    results = []
    for workers in (1, 3):
        with scorer(space, "relative", reward__workers=workers) as score:
            results.append(score(rows, texts)[0].tolist())
    assert results[0] == results[1] and len(set(results[0])) == 12


@pytest.mark.parametrize(
    ("text", "cause"),
    [("raise", "KeyError: 'no such thing'.*in obey"), ("exit", r"died \(exit status 3\)")],
)
def test_a_failure_stops_the_run_and_shows_its_sample(space, text, cause):
    message = f"(?s)obey failed on an answer to rows.jsonl line 3: .*{cause}.*'Q2'.*'{text}'"
    with scorer(space, "obey") as score, pytest.raises(RewardError, match=message):
        score([0, 2, 2], ["fine", "fine", text])


def test_a_function_that_never_returns_is_killed_with_its_children(space):
    with scorer(space, "obey", reward__timeout_seconds=2) as score:
        with pytest.raises(RewardError, match=r"(?s)timed out.* 2 s.*'hang'"):
            score([0], ["hang"])
        wait_for_their_end(space)


def test_skipping_leaves_out_only_the_samples_at_fault(space, capfd):
    with scorer(space, "obey", reward__on_error="skip") as score:
        scores, metrics = score([0, 0, 0, 1, 2], ["fine", "exit", "fine", "raise", "fine"])
    np.testing.assert_array_equal(scores, [1, np.nan, 1, np.nan, 1])
    assert metrics["reward_failed_share"] == (2, 5)
    assert "no such thing" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short", "must return a list of 1"),
        ("words", "a number or None"),
        ("only_alone", "2 answers"),
    ],
)
def test_a_wrong_result_is_a_failure(space, name, message):
    keys = {"reward__try_first": False}
    with scorer(space, name, **keys) as score, pytest.raises(RewardError, match=message):
        score([0, 0], ["a", "b"])


def test_a_function_may_use_sigalrm_and_outlasts_slurms_warning(space):
    with scorer(space, "alarmed", "obey") as score:
        assert score([0], ["term"])[0].tolist() == [8]


def test_workers_die_with_a_parent_that_is_killed(space):
    checked, run = check(space, "obey"), RunFolder(space.folder / "run")
    checked.config.save(run.config)
    run.save_inputs(checked.inputs)
    program = (
        "from pathlib import Path; from conf.schema import Config\n"
        "from runtime.folder import RunFolder; from tests.support.rewards import pool_of\n"
        f"run = RunFolder(Path({str(run.path)!r})); inputs = run.load_inputs()\n"
        "pool = pool_of(Config.load(run.config), inputs)\n"
        f"pool.score(inputs.data, [0], [{tokens(space, ['hang'])[0].tolist()}])"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            wait_until((space.folder / "pids").exists)
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_for_their_end(space)


@pytest.mark.parametrize(
    ("file", "imports"),
    [
        ("search.py", "from search import SCORE"),
        ("runtime.py", "from runtime import SCORE"),
        ("runtime/rewards.py", "from runtime.rewards import SCORE"),
        ("search/objective.py", "from search.objective import SCORE"),
        ("conf/mine.py", "from toolkit import InputError; from conf.mine import SCORE"),
        ("slurm/__init__.py", "import toolkit; from slurm import SCORE"),
    ],
)
def test_a_reward_file_imports_its_neighbours_even_under_our_names(space, file, imports):
    (space.folder / file).parent.mkdir(exist_ok=True)
    (space.folder / file).write_text("SCORE = 3")
    (space.folder / "rewards.py").write_text(f"{imports}\nf = lambda solution_str: SCORE")
    with scorer(space, "f") as score:
        assert score([0], ["a"])[0].tolist() == [3]


def test_reward_files_in_two_folders_each_get_their_own_neighbours(space):
    for number in (1, 20):
        (folder := space.folder / str(number)).mkdir()
        (folder / "utils.py").write_text(f"SCORE = {number}")
        (folder / "r.py").write_text("import utils\nf = lambda solution_str: utils.SCORE")
    checked = space.check("grpo", DATA, reward__fn=[f"{space.folder}/{n}/r.py:f" for n in (1, 20)])
    with closing(pool_of(checked.config, checked.inputs)) as pool:
        assert pool.score(checked.inputs.data, [0], [[END]])[0].tolist() == [21]


def test_an_algorithm_whose_neighbour_would_be_hidden_is_refused(space):
    (space.folder / "search.py").touch()
    (module := space.folder / "mine.py").write_text("import search\nadvantages = loss = None")
    with pytest.raises(InputError, match=r"mine\.py imports search, .* Rename yours"):
        check(space, "length", algorithm__module=module)


@pytest.mark.parametrize(
    ("names", "keys", "message"),
    [
        (["lenght"], {}, "there is no function lenght; it has .*length"),
        (["positional"], {}, r"positional\(a, b\) is called by keyword"),
        (["needs_label"], {}, "needs the argument label.*columns: Answer"),
        (["regex:("], {}, "not a regular expression"),
        (["gsm8kk"], {}, r"Did you mean gsm8k\?"),
        (["length"], {"reward__weights": [1, 2]}, "for each of the 1 functions"),
        (["gsm8k"], {"data": [*DATA, {"prompt": "Q", "Answer": "none"}]}, "line 5: .*no number"),
    ],
)
def test_an_unusable_function_is_refused_before_any_job(space, names, keys, message):
    with pytest.raises(InputError, match=message):
        check(space, *names, **keys)


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "there is no file"), ("import absent", "No module named"), ("def (", "SyntaxError")],
)
def test_a_file_that_does_not_load_is_refused_before_any_job(space, source, message):
    path = space.folder / "rewards.py"
    path.write_text(source) if source else path.unlink()
    with pytest.raises(InputError, match=message):
        check(space, "f")


def test_the_letters_reward_rises_towards_the_right_answer():
    texts = ["bbbb", "abbb", "aa", "aaaaaa", "aaaaa", "aaaa"]
    scores = builtin.letters(["a"] * 6, texts, [[0] * (len(each) + 1) for each in texts])
    assert scores == sorted(set(scores)) and (scores[0], scores[-1]) == (0, 1)


@pytest.mark.soak
def test_a_classifier_gives_the_probability_that_transformers_gives(space):
    import transformers

    config = transformers.BertConfig(
        vocab_size=320,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        max_position_embeddings=16,
        initializer_range=1.0,
        id2label={0: "Good", 1: "Bad"},
    )
    model, folder = transformers.BertForSequenceClassification(config).eval(), space.folder / "bert"
    model.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(space.model)
    tokenizer.save_pretrained(folder)
    expected = model(**tokenizer("the cat", return_tensors="pt")).logits.softmax(1)[0, 0].item()
    with scorer(space, f"classifier:{folder}:good") as score:
        scores, _ = score([0, 0, 0], ["the cat", "", "0123456789" * 5])
    assert scores[0] == pytest.approx(expected, abs=1e-5) and np.isfinite(scores).all()


def test_a_reward_model_with_another_tokenizer_gets_the_text_its_own_way(space):
    from transformers import AutoTokenizer

    own = {"size": 270, "template": TEMPLATE.replace("<|turn|>", "<|end|>")}
    folder = save_model(space.folder / "rm", scores=True, tokenizer=own, max_position_embeddings=50)
    data = [{"prompt": prompt} for prompt in ("the cat:", chat("Q"), "<s>Q", "0123456789" * 9)]
    checked = space.check("grpo", data, models__reward__path=folder)
    assert checked.inputs.retokenize and "reward_text" in checked.graph.calls
    ours = retokenizer_of(checked).tokens(
        checked.inputs.data, range(4), tokens(space, [" yes"] * 4)
    )
    theirs = AutoTokenizer.from_pretrained(folder)
    assert [each.tolist() for each in ours] == [
        theirs("the cat: yes</s>").input_ids,
        theirs.apply_chat_template(chat("Q", " yes"), return_dict=False),
        theirs("Q yes</s>").input_ids,
        [0, *theirs("0123456789" * 9 + " yes</s>").input_ids[-49:]],
    ]


TRL_TEMPLATES = sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))
USUAL_TEMPLATES = ("llama3_2", "mistral_v2", "phi3", "qwen2_5", "qwen3")
TOOL = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {"type": "object", "properties": {}},
    },
}


@pytest.mark.parametrize(
    "template",
    [
        pytest.param(t, id=t.stem, marks=[] if t.stem in USUAL_TEMPLATES else pytest.mark.soak)
        for t in TRL_TEMPLATES
        if not t.stem.startswith("llava")  # They take no plain text as a message's content.
    ],
)
def test_a_reward_model_reads_the_tokens_of_apply_chat_template(space, template):
    from jinja2 import TemplateError
    from transformers import AutoTokenizer

    own = {"template": template.read_text()}
    folder = save_model(
        space.folder / "rm", scores=True, tokenizer=own, max_position_embeddings=9000
    )
    variables = {"enable_thinking": False, "date_string": "1 May"}
    data = [{"prompt": chat("Q", "A", "R")}, {"prompt": chat("Q"), "tools": [TOOL]}]
    data = [{**row, "chat_template_kwargs": variables} for row in data]
    checked = space.check("grpo", data, models__reward__path=folder)
    ours, theirs = (
        retokenizer_of(checked),
        AutoTokenizer.from_pretrained(folder),
    )

    def expected(row, answer):
        whole = [*row["prompt"], {"role": "assistant", "content": answer}]
        options = {"tools": row.get("tools"), "return_dict": False, **variables}
        try:
            return theirs.apply_chat_template(whole, **options)
        except TemplateError:
            assert not answer
            return expected(row, " ")

    for answer in ("yes", "", " no \n", "<think>so</think>yes", "so</think>", "Q"):
        found = ours.tokens(checked.inputs.data, [0, 1], tokens(space, [answer] * 2))
        assert [each.tolist() for each in found] == [expected(row, answer) for row in data]


def test_a_reward_model_without_a_tokenizer_or_a_template_takes_the_actors(space):
    folder = save_model(space.folder / "rm", scores=True, tokenizer={"template": None})
    for lacking in ([], folder.glob("tokenizer*")):
        for path in list(lacking):
            path.unlink()
        checked = space.check("grpo", [{"prompt": chat("Q")}], models__reward__path=folder)
        retokenizer = retokenizer_of(checked)
        [found] = retokenizer.tokens(checked.inputs.data, [0], tokens(space, ["A"]))
        assert space.decode(found) == "<s><|turn|>user\nQ</s>\n<|turn|>assistant\nA</s>\n"


def test_a_function_that_gives_none_in_its_trial_draws_a_warning(space, capsys):
    check(space, "wants_level", data=[{"prompt": "Q", "level": 0}])
    assert "gave None" not in capsys.readouterr().err
    check(space, "counted", "regex:a")
    assert "counted gave None in its trial" in capsys.readouterr().err
