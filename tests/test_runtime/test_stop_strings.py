"""`generation.stop`: an answer ends with the token that completes a stop string."""

import json
from random import Random
from unittest.mock import patch

import pytest
import torch
from tokenizers import Tokenizer, decoders, models

from conf.compose import compose
from conf.errors import InputError
from runtime.generation.stop_strings import StopStrings
from tests.support.data import save_tokenizer
from tests.support.models import TINY
from tests.support.runs import at, train
from toolkit.inputs.check import check_inputs

WORDS = [
    "the",
    " the",
    " cat",
    " answer",
    " is",
    "\n",
    ".",
    " yes",
    " no",
    "é",
    "日本",
    "😀",
    "</s>",
]


def saved(folder, kind):
    save_tokenizer(folder, kind, start=False)
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def with_byte_fallback():
    """As in Llama 2."""
    names = [*(f"<0x{n:02X}>" for n in range(256)), "▁", *"thecanswriyo."]
    names += ["▁t", "he", "▁the", "an"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "n")]
    tokenizer = Tokenizer(
        models.BPE({n: i for i, n in enumerate(names)}, merges, byte_fallback=True)
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_answers_end_where_transformers_ends_them(tmp_path, kind):
    from transformers import AutoTokenizer, StopStringCriteria

    tokenizer, random = saved(tmp_path, kind), Random(0)
    strings = ["e ca", "swer i", "\n\n", " no.", "</s>."]
    ours = StopStrings(strings, tokenizer)
    theirs = StopStringCriteria(AutoTokenizer.from_pretrained(tmp_path), strings)
    ends = set()
    for _ in range(40):
        tokens = tokenizer.encode("".join(random.choices([*WORDS[:9], "</s>"], k=12))).ids
        lengths = range(1, len(tokens) + 1)
        end = next((n for n in lengths if theirs(torch.tensor([tokens[:n]]), None)), None)
        assert ours.end(tokens, 0) == end
        ends.add(end)
    assert None in ends and len(ends) > 5


@pytest.mark.parametrize("kind", ["bytes", "byte fallback"])
def test_a_string_may_span_rounds_and_the_bytes_of_a_character(tmp_path, kind):
    tokenizer = saved(tmp_path, kind) if kind == "bytes" else with_byte_fallback()
    space, random = " " if kind == "bytes" else "▁", Random(0)
    for string in ("é日", "本😀", "😀 th", "\né"):
        stop = StopStrings([string], tokenizer)
        for _ in range(20):
            text = "".join([*random.choices(WORDS, k=9), "\né日本😀 the cat"]).replace(" ", space)
            tokens = tokenizer.encode(text).ids
            end = next(n for n in range(999) if string in tokenizer.decode(tokens[:n], False))
            steps = random.randint(1, 5)
            rounds = (stop.end(tokens[: n + steps], n) for n in range(0, len(tokens), steps))
            assert next(filter(None, rounds)) == end


@pytest.mark.soak
def test_a_run_stops_alike_under_any_plan_and_not_under_min_new_tokens(ranks, tmp_path):
    keys = {"algorithm": "grpo", "train.steps": 1, "train.batch_size": 8, "train.lr": 0}
    keys |= {"generation.max_new_tokens": 40, "generation.min_new_tokens": 6}
    (reward := tmp_path / "reward.py").write_text(
        "import json, pathlib\n"
        "def score(completion_ids, **_):\n"
        "    with open(pathlib.Path(__file__).with_suffix('.jsonl'), 'a') as file:\n"
        "        file.writelines(json.dumps([*map(int, c)]) + '\\n' for c in completion_ids)\n"
        "    return [float(len(c)) for c in completion_ids]\n"
    )
    keys["reward.fn"] = f"{reward}:score"

    def answers(name, more, plan=None):
        run = train(ranks, tmp_path / name, keys | more, plan)
        lines = (log := reward.with_suffix(".jsonl")).read_text().splitlines()
        log.unlink()
        return run, [json.loads(line) for line in lines[-64:]]

    tokenizer, strings = Tokenizer.from_file(str(TINY / "tokenizer.json")), ("ab", "c", "dd")

    def cut(tokens):
        texts = ["".join(map(tokenizer.id_to_token, tokens[:n])) for n in range(len(tokens) + 1)]
        return tokens[: next((n for n in range(7, len(texts)) if texts[n].endswith(strings)), 40)]

    _, free = answers("free", {})
    expected = sorted(map(cut, free))
    assert expected != sorted(free) and any("c" in tokenizer.decode(t[:6]) for t in free)
    stop = {"generation.stop": "[ab,c,dd]"}
    sliced = stop | {"generation.slices": 5}, {"actor_gen": at(pp=2, cache_tokens=100)}
    for name, settings in {"plain": (stop,), "sliced": sliced}.items():
        run, found = answers(name, *settings)
        assert sorted(found) == expected
        assert run.metrics[0]["cut_off_share"] <= sum(len(each) == 40 for each in found) / 64


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["generation.stop=[a,'']"], "generation.stop has an empty string"),
        (["generation.stop=[a]", "data.path=synthetic"], "generation.stop needs a tokenizer"),
        (["workload.force_lengths=true"], "needs workload.response_tokens"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_launch(keys, message):
    with pytest.raises(InputError, match=message):
        check_inputs(compose(keys))


@pytest.mark.parametrize(("text", "warns"), [("\\n\\n", True), ("\n\n", False)])
def test_a_line_break_that_was_not_unescaped_brings_a_warning(text, warns):
    with patch("toolkit.inputs.check.warn") as warn:
        checked = check_inputs(compose([f'generation.stop=["{text}"]', "reward.try_first=false"]))
    assert checked.config.generation.stop == [text]
    assert ("no line break" in str(warn.call_args_list)) == warns


FORCED = {
    "data.path": "synthetic",
    "workload.prompt_tokens": 4,
    "workload.force_lengths": True,
    "workload.response_tokens": 8,
    "workload.response_spread": 1,
}


def test_forced_lengths_keep_their_tail_on_synthetic_data(ranks, tmp_path):
    keys = {"algorithm": "grpo", "generation.max_new_tokens": 30, "train.steps": 1}
    [step] = train(ranks, tmp_path, FORCED | keys).metrics
    assert step["response_length_deciles"][-1] == 30
    assert step["response_length"] == pytest.approx(8, rel=0.2)


def test_forced_lengths_must_fit_the_models_positions():
    keys = FORCED | {"generation.max_new_tokens": 4094}
    with pytest.raises(InputError, match="come to 4,098 tokens"):
        check_inputs(compose([f"{name}={value}" for name, value in keys.items()]))
