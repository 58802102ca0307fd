import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from conf.errors import InputError
from runtime.data.builtin import synthetic_rows
from runtime.data.rows import Rows, rows_for_step
from runtime.data.text import Text
from tests.support.data import END, START, Workspace, chat, save_rows, save_tokenizer

ASKED = "<s><|turn|>user\nQ</s>\n<|turn|>assistant\n"
SHARE_GPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "yes"}]


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


@pytest.mark.parametrize(
    ("row", "keys", "prompt"),
    [
        ("Q", {}, "<s>Q"),
        ({"question": "Q", "answer": "1"}, {}, "<s>Q"),
        ({"prompt": "<s>Q"}, {}, "<s>Q"),
        ({"prompt": "no", "Body": "Q"}, {"data__prompt_key": "body"}, "<s>Q"),
        ({"info": {"text": "Q"}}, {"data__prompt_key": "info.text"}, "<s>Q"),
        ({"prompt": "Q"}, {"data__as_chat": True}, ASKED),
        ({"prompt": chat("Q"), "reward_model": {"ground_truth": "1"}}, {}, ASKED),
        ({"prompt": chat([{"type": "text", "text": "Q"}])}, {}, ASKED),
        ({"prompt": chat("Q", "I think")}, {}, ASKED + "I think"),
        ({"messages": chat("Q", "the answer")}, {}, ASKED),
        (chat("Q"), {}, ASKED),
        ({"conversations": SHARE_GPT}, {}, ASKED),
        ({"instruction": "Q", "input": "", "output": "A"}, {}, ASKED),
        ({"instruction": "Q", "input": "I"}, {}, ASKED.replace("Q", "Q\n\nI")),
        ({"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}, {}, ASKED),
        (chat("Q"), {"data__chat_template": "plain"}, "<s>User: Q\n\nAssistant:"),
        (chat("Q"), {"data__system_prompt": "S"}, "<s><|turn|>system\nS</s>\n" + ASKED[3:]),
    ],
)
def test_each_form_gives_its_prompt_with_one_start_token(space, row, keys, prompt):
    rows = space.rows([row, row], **keys)
    assert space.decode(rows.prompt(1)) == prompt
    assert rows.prompt(1).tolist().count(START) == 1
    assert rows.response_lengths.shape == (2, 0)


@pytest.mark.parametrize(
    ("row", "prompt", "learned"),
    [
        ({"prompt": "Q:", "completion": " yes"}, "<s>Q:", " yes</s>"),
        ({"prompt": "Q:", "completion": " yes</s>\n"}, "<s>Q:", " yes</s>"),
        ({"question": "Q:", "answer": 42}, "<s>Q:", "42</s>"),
        ({"prompt": "Q: ", "completion": "yes"}, "<s>Q:", " yes</s>"),
        ({"text": "the cat"}, "<s>", "the cat</s>"),
        ({"prompt": chat("Q"), "completion": chat("", "yes")[1:]}, ASKED, "yes</s>"),
        ({"prompt": "Q", "messages": chat("Q", "yes")}, ASKED, "yes</s>"),
        ({"instruction": "Q", "output": "yes"}, ASKED, "yes</s>"),
        ({"conversations": SHARE_GPT}, ASKED, "yes</s>"),
        ({"messages": chat("Q", "yes", "say yes", "no", "bye")}, ASKED, "yes</s>no</s>"),
    ],
)
def test_each_form_gives_its_completion_with_one_end_token(space, row, prompt, learned):
    rows = space.rows([row, row], "sft")
    assert space.decode(rows.prompt(1)) == prompt
    assert space.learned(rows, 1) == learned
    assert rows.response(1, 0)[-1] == END
    assert rows.response_lengths[1, 0] == len(rows.response(1, 0))


def test_a_turn_of_weight_zero_is_not_learned(space):
    messages = chat("Q", "no", "again", "yes")
    messages[1]["weight"] = 0
    assert space.learned(space.rows([{"messages": messages}], "sft")) == "yes</s>"


HUMAN = "\n\nHuman: Q\n\nAssistant: hm\n\nHuman: so?\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "Q:", "chosen": " yes", "rejected": " no"}, "<s>Q:", [" yes", " no"]),
        ({"prompt": chat("Q"), "chosen": "yes", "rejected": "no"}, ASKED, ["yes", "no"]),
        ({"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}, ASKED, ["yes", "no"]),
        ({"prompt": "Q", "chosen": chat("Q", "a"), "rejected": chat("Q", "b")}, ASKED, ["a", "b"]),
        ({"chosen": HUMAN + " I do", "rejected": HUMAN + " I don't"}, "<s>" + HUMAN, None),
        ({"chosen": "the cat", "rejected": "the car"}, "<s>the", [" cat", " car"]),
        ({"chosen": "yes", "rejected": "no"}, "<s>", ["yes", "no"]),
        ({"conversations": SHARE_GPT[:1], "chosen": SHARE_GPT[1], "rejected": "no"}, ASKED, None),
    ],
)
def test_a_pair_shares_its_prompt_and_has_the_chosen_answer_first(space, row, prompt, answers):
    rows = space.rows([row], "dpo")
    answers = answers or ([" I do", " I don't"] if HUMAN in prompt else ["yes", "no"])
    assert space.decode(rows.prompt(0)) == prompt
    assert [space.learned(rows, 0, j) for j in (0, 1)] == [each + "</s>" for each in answers]


def test_without_a_start_token_every_answer_still_has_a_token_before_it(tmp_path):
    space = Workspace(tmp_path, tokenizer={"start": False})
    text = space.rows([{"text": "the cat"}], "sft")
    assert (space.decode(text.prompt(0)), space.learned(text)) == ("the", " cat</s>")
    merged = space.rows([{"prompt": "th", "completion": "e"}], "sft")
    assert space.decode(merged.prompt(0)) + space.learned(merged) == "the</s>"
    assert space.learned(merged) == "e</s>"
    pair = space.rows([{"chosen": "yes", "rejected": "no"}], "rm")
    assert (pair.prompt(0).tolist(), space.learned(pair, j=1)) == ([END], "no</s>")


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("sft", {"prompt": "Q"}, "no column holds a completion.*data.response_key"),
        ("sft", {"messages": chat("Q")}, "no answer of the assistant"),
        ("dpo", {"prompt": "Q", "good": "a", "bad": "b"}, "data.chosen_key"),
        ("dpo", {"prompt": "Q", "chosen": "a", "rejected": None}, "'rejected' is null"),
        ("dpo", {"chosen": chat("Q", "a"), "rejected": chat("R", "a")}, "no shared prompt"),
        ("ppo", {"prompt": []}, "is empty"),
        ("ppo", {"prompt": chat("")}, "is empty"),
    ],
)
def test_a_row_that_lacks_what_the_algorithm_needs_is_refused(space, algorithm, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl line 1: .*{message}"):
        space.rows([row], algorithm)


def test_messages_need_a_template_and_alpaca_does_not(tmp_path):
    space = Workspace(tmp_path, tokenizer={"template": None})
    with pytest.raises(InputError, match=r"no chat template\. Set data\.chat_template"):
        space.rows([chat("Q")])
    assert space.decode(space.rows([{"instruction": "Q"}]).prompt(0)) == "<s>Q\n\n"


LONG = ["ok", "ok", "0123456789"]


def test_a_long_last_prompt_is_named_dropped_or_truncated(space, capsys):
    limit = {"data__max_prompt_tokens": 5}
    with pytest.raises(
        InputError, match=r"line 3: the prompt has 11 tokens, over data\.max_prompt"
    ):
        space.rows(LONG, **limit)
    for _ in ("fresh", "cached"):
        assert len(space.rows(LONG, data__too_long="drop", **limit)) == 2
        said = capsys.readouterr().err
        assert "1 of 3 rows were too long and dropped" in said
        assert "tokens, over" in said or "that is over" in said
    assert space.decode(space.rows(LONG, data__too_long="truncate", **limit).prompt(2)) == "<s>6789"
    with pytest.raises(InputError, match=r"no rows to use\. 1 of 1"):
        space.rows(LONG[2:], data__too_long="drop", **limit)


def test_the_first_bad_row_is_the_one_reported(space):
    with pytest.raises(InputError, match="line 3: the prompt has"):
        space.rows([*LONG, ""], data__max_prompt_tokens=5)


def test_a_prompt_must_leave_room_for_the_generated_answer(space):
    assert len(space.rows(LONG, generation__max_new_tokens=2037)) == 3
    with pytest.raises(InputError, match=r"line 3: .*max_new_tokens=2038.*2,048 positions"):
        space.rows(LONG, generation__max_new_tokens=2038)
    with pytest.raises(InputError, match="leaves no room for a prompt"):
        space.rows(LONG, generation__max_new_tokens=2048)


def test_a_long_answer_is_refused_or_loses_its_end(space):
    data, limit = [{"prompt": "Q", "completion": "0123456789"}], {"data__max_response_tokens": 4}
    with pytest.raises(InputError, match=r"the answer has 11 tokens, over data\.max_response"):
        space.rows(data, "sft", **limit)
    assert space.learned(space.rows(data, "sft", data__too_long="truncate", **limit)) == "0123"


@pytest.mark.parametrize("policy", ["drop", "truncate"])
def test_a_pair_whose_prompt_fills_the_positions_never_reaches_a_loss(tmp_path, capsys, policy):
    space = Workspace(tmp_path, max_position_embeddings=11)
    data = [{"prompt": prompt, "chosen": "1", "rejected": "2"} for prompt in LONG]
    with pytest.raises(InputError, match=r"line 3: .*over the model's 11 positions"):
        space.rows(data, "dpo")
    assert len(space.rows(data, "dpo", data__too_long=policy)) == 2
    assert "1 of 3 rows were too long and dropped" in capsys.readouterr().err


def test_empty_and_identical_answers_are_reported(space, capsys):
    space.rows([{"prompt": "Q", "chosen": "a", "rejected": each} for each in ("a", "")], "dpo")
    printed = capsys.readouterr().err
    assert "same chosen and rejected answer; the first is rows.jsonl line 1" in printed
    assert "an empty answer; the first is rows.jsonl line 2" in printed


def test_a_token_past_the_vocabulary_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"line 2: .*vocab_size is 262"):
        Workspace(tmp_path, vocab_size=262).rows(["1", "the cat sat"])


def test_a_word_that_a_word_list_lacks_is_named_by_its_line(space):
    words = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "yes": 2, "no": 3}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["<s>", "</s>"])
    words.save(str(space.model / "tokenizer.json"))
    assert space.rows(["yes no"]).prompt(0).tolist() == [2, 3]
    with pytest.raises(InputError, match="line 2: the tokenizer cannot read"):
        space.rows(["yes", "maybe", "no"])


def test_a_continuation_keeps_the_space_that_decoding_alone_drops(tmp_path):
    rows = Workspace(tmp_path, tokenizer={"kind": "pieces"}).rows(["the cat", "sat"])
    text, answer = Text(rows.folder), [*rows.prompt(1)[1:], END]
    assert (text.completion(answer), text.continuation(0, answer)) == ("sat", " sat")


def test_text_gives_prompts_as_written_and_answers_without_special_tokens(space):
    rows = space.rows([{"prompt": "<s>Q"}, {"prompt": chat("Q")}])
    text = Text(rows.folder)
    assert (text.prompt(0), text.prompt(1)) == ("<s>Q", ASKED)
    assert text.completion([*rows.prompt(0), 319, END]) == "Q"


def test_the_cache_follows_content_tokenizer_and_settings(space):
    first = space.rows(["the cat"]).folder
    written = (first / "tokens.bin").stat().st_mtime_ns
    assert space.rows(["the cat"], data__shuffle=False, seed=3).folder == first
    assert (first / "tokens.bin").stat().st_mtime_ns == written
    others = [space.rows(["the mat"]), space.rows(["the cat"], data__as_chat=True)]
    save_tokenizer(space.model, size=265)
    others.append(space.rows(["the cat"]))
    assert len({Rows(first).fingerprint, *(each.fingerprint for each in others)}) == 4


def test_a_damaged_cache_entry_is_made_anew(space):
    (space.rows(["the cat"]).folder / "tokens.bin").unlink()
    assert space.decode(space.rows(["the cat"]).prompt(0)) == "<s>the cat"


def test_launches_that_race_share_one_whole_entry(space):
    path = save_rows(space.folder / "many.jsonl", [f"prompt {n}" for n in range(3000)])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(space.rows, [path] * 4))
    assert [each.record(2999).prompt for each in results] == ["prompt 2999"] * 4
    assert list((space.folder / "cache/data").iterdir()) == [results[0].folder]


def test_a_cache_that_cannot_be_written_names_the_setting(space):
    with pytest.raises(InputError, match=r"cannot be written.*cache_dir"):
        space.rows(["Q"], cache_dir=space.model / "config.json")


def test_held_out_rows_stop_at_their_limit(space):
    held_out = save_rows(space.folder / "held.jsonl", [{"text": t} for t in ("a", "b", None)])
    checked = space.check("sft", [{"text": "c"}], eval__path=held_out, eval__max_rows=2)
    assert len(Rows(checked.inputs.eval_data)) == 2
    with pytest.raises(InputError, match=r"held\.jsonl line 3"):
        space.check("sft", [{"text": "c"}], eval__path=held_out)


def test_rows_of_a_newer_format_are_refused(space):
    folder = space.rows(["Q"]).folder
    (folder / "rows.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade"):
        Rows(folder)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 12), st.integers(1, 12), st.integers(0, 2**70), st.booleans())
def test_every_epoch_uses_every_row_once(count, batch, seed, shuffle):
    steps = [rows_for_step(count, batch, seed, step, shuffle) for step in range(1, count + 1)]
    taken = [row for step in steps for row in step]
    assert {len(step) for step in steps} == {batch}
    for start in range(0, len(taken), count):
        epoch = taken[start : start + count]
        assert (sorted(epoch) if shuffle else epoch) == list(range(count))


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_planner_sees_the_rows_that_each_step_takes(tmp_path, shuffle):
    rows = Rows(synthetic_rows(tmp_path, 7, [3], 10))
    taken = [rows_for_step(7, 5, 3, step, shuffle) for step in range(1, 5)]
    assert rows.by_step(4, 5, 3, shuffle).tolist() == taken


def test_the_order_changes_with_the_epoch_and_the_seed():
    orders = {tuple(rows_for_step(20, 20, seed, step, True)) for seed in (0, 1) for step in (1, 2)}
    assert len(orders) == 4
