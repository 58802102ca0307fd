import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest

from conf.errors import InputError
from runtime.data.tokenizer import load_tokenizer
from runtime.folder import RunFolder
from runtime.rewards import builtin
from runtime.rewards.pool import RewardError, RewardPool
from runtime.rewards.retokenize import Retokenizer
from tests.support.data import END, TEMPLATE, Workspace, chat, save_model
from tests.support.shared import shared_data

FUNCTIONS = """
import asyncio, json, os, random, signal, subprocess, sys, time
from pathlib import Path

HERE = Path(__file__).parent

def record(**arguments):
    print("noise", flush=True)
    os.write(1, b"more noise")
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

def needs_label(completions, label):
    pass
"""
DATA = [{"prompt": f"Q{n}", "Answer": str(n)} for n in range(4)]


@pytest.fixture
def space(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return Workspace(tmp_path)


def check(space, *names, data=DATA, **keys):
    built_in = ("gsm8k", "regex:", "classifier:")
    specs = [n if n.startswith(built_in) else f"{space.folder}/rewards.py:{n}" for n in names]
    return space.check("grpo", data, reward__fn=specs, **keys)


def tokens(space, texts):
    encoded = load_tokenizer(space.model, space.folder / "cache").encode(texts)
    return [np.array([*each, END]) for each in encoded]


@contextmanager
def scorer(space, *names, **keys):
    checked = check(space, *names, **keys)
    with closing(RewardPool(checked.config, checked.inputs)) as pool:
        yield lambda rows, texts: pool.score(checked.inputs.data, rows, tokens(space, texts))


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


def test_a_sample_without_a_finite_score_from_any_function_is_left_out_and_counted(space):
    with scorer(space, "length", "literal", reward__weights=[0, 1]) as score:
        scores, metrics = score([0] * 7, ["1", "none", "nan", "inf", "-inf", "1e39", "0.5"])
    np.testing.assert_array_equal(scores, [1, *[np.nan] * 5, 0.5])
    assert (metrics["reward_invalid_share"], metrics["reward_failed_share"]) == ((5, 7), (0, 7))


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
    with scorer(space, name) as score, pytest.raises(RewardError, match=message):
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
        "from runtime.folder import RunFolder; from runtime.rewards.pool import RewardPool\n"
        f"run = RunFolder(Path({str(run.path)!r})); inputs = run.load_inputs()\n"
        "pool = RewardPool(Config.load(run.config), inputs)\n"
        f"pool.score(inputs.data, [0], [{tokens(space, ['hang'])[0].tolist()}])"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as parent:
        try:
            wait_until((space.folder / "pids").exists)
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_for_their_end(space)


def test_a_reward_file_imports_its_neighbours_even_under_our_names(space):
    (space.folder / "search.py").write_text("SCORE = 3")
    (space.folder / "rewards.py").write_text("import search\nf = lambda **k: [search.SCORE]")
    with scorer(space, "f") as score:
        assert score([0], ["a"])[0].tolist() == [3]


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


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 = 7\n#### 1,234", "1234"),
        ("#### -5 apples, not 6", "-5"),
        ("So 2 cost $18.00.", "18"),
        (r"\boxed{1{,}000} in 2 steps", "1000"),
        ("it is 10-3", "3"),
        ("1,2,3", "3"),
        ("lost -$.5", "-0.5"),
        ("no idea ####", None),
    ],
)
def test_the_final_number_is_found(text, number):
    assert builtin.final_number(text) == (number and Decimal(number))


def test_gsm8k_accepts_each_reference_solution_and_few_of_its_neighbours():
    lines = shared_data("gsm8k/test.jsonl").read_text().splitlines()
    answers = [json.loads(line)["answer"] for line in lines]
    finals = [each.rpartition("#### ")[2].replace(",", "") for each in answers]
    assert set(builtin.gsm8k([f"It is {each}." for each in finals], answer=answers)) == {1}
    expected = [float(a == b) for a, b in zip(finals[1:], finals, strict=False)]
    assert builtin.gsm8k(answers[1:], answer=answers[:-1]) == expected


def test_the_letters_reward_rises_towards_the_right_answer():
    texts = ["bbbb", "abbb", "aa", "aaaaaa", "aaaaa", "aaaa"]
    scores = builtin.letters(["a"] * 6, texts, [[0] * (len(each) + 1) for each in texts])
    assert scores == sorted(set(scores)) and (scores[0], scores[-1]) == (0, 1)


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
    ours = Retokenizer(checked.config, checked.inputs).tokens(
        checked.inputs.data, range(4), tokens(space, [" yes"] * 4)
    )
    theirs = AutoTokenizer.from_pretrained(folder)
    assert [each.tolist() for each in ours] == [
        theirs("the cat: yes").input_ids,
        theirs.apply_chat_template(chat("Q", " yes"), return_dict=False),
        theirs("Q yes").input_ids,
        [0, *theirs("0123456789" * 9 + " yes").input_ids[-49:]],
    ]
