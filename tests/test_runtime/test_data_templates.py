"""What a row holds reaches the model, or the launch says that it does not."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from conf.errors import InputError
from runtime.data.rows import Rows
from tests.support.conversations import TRL_TEMPLATES, call, tool, trl_workspace
from tests.support.data import TEMPLATE, Workspace, chat, save_rows
from toolkit.inputs import data as reading
from toolkit.inputs.first_release import tokenized_anew

TOOLS = [tool("weather", "city")]
ARGUMENTS = {"city": "Zürich"}


@pytest.fixture
def space(tmp_path):
    return trl_workspace(tmp_path)


def under(name):
    return {"data__chat_template": TRL_TEMPLATES[name]}


def whole(space, rows, row=0):
    return space.decode([*rows.prompt(row), *rows.response(row, 0)])


def templated(space, name, messages, **options):
    template = TRL_TEMPLATES[name].read_text() if name else None
    tokenizer = AutoTokenizer.from_pretrained(space.model)
    return tokenizer.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )


def calling(arguments=ARGUMENTS, name="weather"):
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
    return [
        *chat("Q"),
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "Wet."},
    ]


def test_reasoning_that_a_template_drops_is_named_with_a_remedy_that_keeps_it(space, capsys):
    data = [chat("2+2?", "<think>\nadd them</think>4")]
    for _ in ("fresh", "cached"):
        space.rows(data, "sft", **under("deepseek_r1_distill"))
        said = capsys.readouterr().err
        assert "1 of 1 rows lose the answer's reasoning" in said
        assert "rows.jsonl line 1" in said and "data.chat_template" in said
    rows = space.rows(data, "sft", **under("deepseek_r1_distill_training"))
    assert space.learned(rows) == "add them</think>4<｜end▁of▁sentence｜>"
    assert not capsys.readouterr().err


def test_a_dropped_text_is_noticed_though_the_same_text_stands_elsewhere(space, capsys):
    space.rows([chat("4", "<think>4</think>4")], "sft", **under("deepseek_r1_distill"))
    assert "lose the answer's reasoning" in capsys.readouterr().err


def test_two_turns_with_inline_reasoning_are_trained(space, capsys):
    messages = chat("Q", "<think>\nfirst\n</think>\n\nyes", "R", "<think>\nsecond\n</think>\n\nno")
    rows = space.rows([messages], "sft", **under("qwen3_thinking_2507"))
    assert whole(space, rows) + "\n" == templated(space, "qwen3_thinking_2507", messages)
    assert space.learned(rows) == "yes<|im_end|>second\n</think>\n\nno<|im_end|>"
    assert "lose the reasoning of earlier turns" in capsys.readouterr().err


def test_a_text_that_a_template_rewrites_is_reported(tmp_path, capsys):
    template = TEMPLATE.replace("m.content", "m.content | replace('cat', '')")
    space = Workspace(tmp_path, tokenizer={"template": template})
    rows = space.rows([chat("Q", "yes"), chat("the cat sat", "no")], "sft")
    assert space.learned(rows, 1) == "no</s>"
    assert "1 of 2 rows lose text of the user" in capsys.readouterr().err


def test_a_template_that_writes_no_answer_is_refused(tmp_path):
    template = TEMPLATE.replace("in messages", "in messages if m.role == 'user'")
    with pytest.raises(InputError, match="line 1: the chat template drops the assistant's answer"):
        Workspace(tmp_path, tokenizer={"template": template}).rows([chat("Q", "A")], "sft")


def test_a_started_answer_keeps_its_last_space(space):
    rows = space.rows([{"prompt": chat("Q", "It is ")}])
    expected = templated(space, None, chat("Q", "It is "), continue_final_message=True)
    assert space.decode(rows.prompt(0)) == expected
    assert expected.endswith("It is ")


@pytest.mark.parametrize(
    ("in_row", "as_key", "thinks"),
    [
        ({"enable_thinking": False}, None, False),
        ('{"enable_thinking": false}', None, False),
        (None, {"enable_thinking": False}, False),
        ({"enable_thinking": None}, {"enable_thinking": False}, False),
        ({"enable_thinking": True}, {"enable_thinking": False}, True),
    ],
)
def test_template_variables_come_from_the_row_and_then_the_key(space, in_row, as_key, thinks):
    keys = {"data__chat_template_kwargs": as_key} if as_key else {}
    data = [{"prompt": chat("Q"), "chat_template_kwargs": in_row}]
    ours = space.decode(space.rows(data, **under("qwen3"), **keys).prompt(0))
    options = {"add_generation_prompt": True, "enable_thinking": thinks}
    assert ours == templated(space, "qwen3", chat("Q"), **options)
    assert ("</think>" in ours) != thinks


def test_template_variables_without_effect_are_reported(space, capsys):
    keys = {"data__chat_template_kwargs": {"enable_thinkng": False}, **under("qwen3")}
    space.rows([chat("Q")], **keys)
    assert "'enable_thinkng' in chat_template_kwargs" in capsys.readouterr().err
    space.rows(["Q"], **keys)
    assert "data.chat_template_kwargs has no effect" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 1: chat_template_kwargs may not set chat_template"):
        space.rows([{"prompt": chat("Q"), "chat_template_kwargs": {"chat_template": "x"}}])


@pytest.mark.parametrize(("name", "day"), [("llama3_2", "09 Mar 2024"), ("gptoss", "2024-03-09")])
def test_a_template_prints_the_date_of_the_run(space, name, day):
    def prompt(date):
        rows = space.rows([chat("Q")], data__template_date=date, **under(name))
        return space.decode(rows.prompt(0))

    assert day in prompt("2024-03-09")
    assert prompt("2025-03-09") == prompt("2024-03-09").replace(day, day.replace("2024", "2025"))


def test_rows_are_shared_between_days_unless_the_template_prints_the_date(space):
    days = ("2024-03-09", "2024-03-10")
    assert len({space.rows([chat("Q")], data__template_date=day).folder for day in days}) == 1
    with pytest.raises(InputError, match=r"data\.template_date=soon must be a date"):
        space.rows([chat("Q")], data__template_date="soon")


def share_gpt(value):
    turns = {"human": "Q", "function_call": value, "observation": "rain", "gpt": "Wet."}
    return [{"from": role, "value": text} for role, text in turns.items()]


def with_call(**fields):
    return [calling()[0], {"role": "assistant", "content": "", **fields}, *calling()[2:]]


FLAT = {"name": "weather", "arguments": ARGUMENTS}
SPELLINGS = {
    "arguments_as_text": calling(json.dumps(ARGUMENTS)),
    "share_gpt": share_gpt(json.dumps(FLAT)),
    "share_gpt_in_tags": share_gpt(f"<tool_call>\n{json.dumps(FLAT)}\n</tool_call>"),
    "calls_as_text": with_call(tool_calls=json.dumps([FLAT])),
    "old_openai": with_call(function_call={**FLAT, "arguments": json.dumps(ARGUMENTS)}),
}


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_call_is_learned_in_the_templates_own_form(space, capsys, name, spelling):
    row = {"messages": SPELLINGS[spelling], "tools": json.dumps(TOOLS)}
    rows = space.rows([row], "sft", **under(name))
    assert whole(space, rows) == templated(space, name, calling(), tools=TOOLS).rstrip()
    assert '{"city": "Zürich"}' in space.learned(rows) and "rain" not in space.learned(rows)
    assert not capsys.readouterr().err


def test_a_template_that_wants_arguments_as_text_gets_text(space):
    rows = space.rows([calling()], "sft", **under("deepseekv3"))
    text = json.dumps(ARGUMENTS, ensure_ascii=False)
    assert whole(space, rows) == templated(space, "deepseekv3", calling(text))


def test_a_template_that_prints_arguments_as_they_come_gets_json_text(tmp_path):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    space = Workspace(tmp_path, tokenizer={"template": TEMPLATE.replace("</s>", calls + "</s>")})
    rows = space.rows([calling('{"city":"Bern"}')], "sft")
    assert space.learned(rows) == 'weather{"city":"Bern"}</s>Wet.</s>'


def test_a_column_whose_text_is_in_the_row_anyway_is_not_reported(space, capsys):
    space.rows([{"instruction": "Add.", "text": "Add. 4"}], "sft", data__prompt_key="text")
    assert not capsys.readouterr().err


def test_calls_without_text_are_given_the_content_that_the_template_needs(space, capsys):
    messages = [*calling(), *calling()]
    messages[1] = messages[1] | {"content": None}
    rows = space.rows([messages], "sft", **under("smollm2"))
    assert whole(space, rows) + "\n" == templated(space, "smollm2", calling() * 2)
    assert "lose tool calls" in capsys.readouterr().err
    rows = space.rows([calling()], "sft", **under("deepseek_r1_distill_training"))
    assert "Zürich" in space.learned(rows)
    assert "in the spelling that it reads" in capsys.readouterr().err


def test_a_result_between_a_call_and_its_text_is_not_learned(space):
    messages = calling()
    messages[1]["content"] = "Asking."
    rows = space.rows([messages], "sft", **under("gemma4"))
    assert whole(space, rows).index("rain") < whole(space, rows).index("Asking.")
    assert all(each in space.learned(rows) for each in ("Zürich", "Asking.", "Wet."))
    assert "rain" not in space.learned(rows)


def test_an_end_token_in_the_arguments_does_not_end_the_call(space):
    rows = space.rows([calling({"city": "a</s>b"})[:2]], "sft", **under("qwen2_5"))
    assert space.learned(rows).endswith('a</s>b"}}\n</tool_call><|im_end|>')


def test_a_function_call_that_is_no_call_is_refused(space):
    with pytest.raises(InputError, match=r"line 1: message 2 .* tool call that is not of the form"):
        space.rows([share_gpt("look outside")], "sft")


@pytest.mark.parametrize("in_files", [False, True])
def test_rows_with_tools_get_the_template_named_tool_use(tmp_path, in_files):
    named = {"default": TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    space = Workspace(tmp_path, tokenizer={"template": listed})
    if in_files:
        AutoTokenizer.from_pretrained(space.model).save_pretrained(space.model)
        assert (space.model / "additional_chat_templates/tool_use.jinja").exists()
    rows = space.rows([{"prompt": chat("Q"), "tools": tools} for tools in (TOOLS, None)])
    for row, tools in enumerate((TOOLS, None)):
        expected = templated(space, None, chat("Q"), tools=tools, add_generation_prompt=True)
        assert space.decode(rows.prompt(row)) == expected
        assert ("weather" in expected) == bool(tools)


@pytest.mark.parametrize("writer", ["pyarrow", "datasets"])
def test_parquet_rows_with_different_tools_give_the_tokens_of_json_lines(space, writer):
    adding = calling({"a": 1, "b": 2}, "add")
    adding[1]["tool_calls"].append(call("add", {"a": 3}))
    data = [
        {"messages": calling(), "tools": TOOLS},
        {"messages": adding, "tools": [tool("add", "a", "b")]},
        {"messages": chat("Q", "A"), "tools": None},
    ]
    path = space.folder / "rows.parquet"
    if writer == "pyarrow":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(data), path)
    else:
        pytest.importorskip("datasets").Dataset.from_list(data).to_parquet(path)
    ours, plain = (space.rows(each, "sft", **under("qwen2_5")) for each in (path, data))
    for row in range(len(data)):
        assert whole(space, ours, row) == whole(space, plain, row)
        assert space.learned(ours, row) == space.learned(plain, row)


@pytest.mark.parametrize("column", ["input", "context", "system", "history", "tools"])
def test_a_cell_that_pandas_wrote_as_nan_is_empty(space, column):
    row = {"instruction": "Q", "output": "A"}
    rows = space.rows([row | {column: float("nan")}, row], "sft")
    assert whole(space, rows, 0) == whole(space, rows, 1)


def test_an_unquoted_number_is_learned_as_typed(space):
    path = space.folder / "numbers.jsonl"
    path.write_text('{"instruction": "Add", "input": 1e3, "output": 1.10}\n')
    rows = space.rows(path, "sft")
    assert "Add\n\n1e3" in space.decode(rows.prompt(0))
    assert space.learned(rows) == "1.10</s>"


def test_a_system_column_beside_plain_rows_is_reported_with_a_remedy_that_uses_it(space, capsys):
    data = [{"system": "Be kind.", "prompt": "Q", "completion": "A"}]
    space.rows(data, "sft")
    said = capsys.readouterr().err
    assert "column 'system' that the model does not see" in said and "data.as_chat=true" in said
    assert "system\nBe kind." in whole(space, space.rows(data, "sft", data__as_chat=True))
    assert not capsys.readouterr().err


def test_a_context_goes_before_its_question(space, capsys):
    data = [{"context": "It rains.", "question": "Wet?", "answer": "yes"}]
    assert space.decode(space.rows(data).prompt(0)) == "<s>It rains.\n\nWet?"
    assert not capsys.readouterr().err
    assert space.decode(space.rows(data, data__prompt_key="question").prompt(0)) == "<s>Wet?"
    assert "column 'context' that the model does not see" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"prompt": "Q", "input": "more"}, "input"),
        ({"question": "Q", "context": ["a", "b"]}, "context"),
        ({"question": "Which?", "choices": ["red", "blue"]}, "choices"),
        ({"question": "Which?", "options": {"A": "red", "B": "blue"}}, "options"),
        ({"question": "Who?", "article": "It was Ann."}, "article"),
        ({"prompt": "Q", "tools": TOOLS}, "tools"),
        ({"prompt": "Q", "chat_template_kwargs": {"think": False}}, "chat_template_kwargs"),
        ({"prompt": chat("Q"), "functions": ["sort", "merge"]}, "functions"),
        ({"prompt": [{"role": "system", "content": "One."}, *chat("Q")], "system": "S"}, "system"),
    ],
)
def test_other_columns_that_the_model_does_not_see_are_reported(space, capsys, row, column):
    space.rows([row])
    assert f"column {column!r} that the model does not see" in capsys.readouterr().err


def test_choices_that_the_prompt_spells_out_are_not_reported(space, capsys):
    choices = {"text": ["red", "blue"], "label": ["A", "B"]}
    space.rows([{"prompt": "Which? A: red, B: blue", "choices": choices}])
    assert not capsys.readouterr().err


def test_functions_that_describe_tools_reach_the_template(space):
    rows = space.rows([{"prompt": chat("Q"), "functions": json.dumps(TOOLS)}], **under("qwen2_5"))
    assert "Looks it up." in space.decode(rows.prompt(0))


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "phi4_mini_reasoning", "qwen2_5"])
def test_a_later_system_message_puts_nothing_but_answers_into_the_loss(space, name):
    messages = [*chat("Who?", "Ann"), {"role": "system", "content": "Be brief."}, *chat("Q", "Bo")]
    learned = space.learned(space.rows([messages], "sft", **under(name)))
    assert re.sub(r"<[^>]*>", " ", learned).split() == ["Ann", "Bo"]


def test_an_empty_field_of_reasoning_does_not_hide_a_filled_one(space):
    answer = {"role": "assistant", "content": "4", "reasoning_content": "", "thinking": "add them"}
    assert "add them" in space.learned(space.rows([[*chat("Q"), answer]], "sft", **under("qwen3")))


def test_a_reward_models_conversation_ends_as_its_template_ends_it(space):
    row = {"chosen": chat("Q", "yes"), "rejected": chat("Q", "no")}
    rows = space.rows([row], "rm", **under("qwen2_5"))
    assert whole(space, rows) == templated(space, "qwen2_5", row["chosen"])
    assert whole(space, rows).endswith("<|im_end|>\n")


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GemmaTokenizer"])
def test_a_byte_level_tokenizer_keeps_its_spaces_whatever_class_it_names(tmp_path, name):
    space = Workspace(tmp_path, tokenizer={"tokenizer_class": name})
    assert space.decode(space.rows(["the cat sat"]).prompt(0)) == "<s>the cat sat"


def test_a_class_that_garbles_text_is_named(tmp_path, capsys):
    Workspace(tmp_path, tokenizer={"tokenizer_class": "GemmaTokenizer"}).rows(["the cat"])
    assert "GemmaTokenizer of transformers" in capsys.readouterr().err


def test_a_tokenizer_that_was_saved_without_its_spaces_is_refused(tmp_path):
    space = Workspace(tmp_path)
    saved = json.loads((space.model / "tokenizer.json").read_text())
    saved["model"]["unk_token"] = None
    saved["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    (space.model / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(InputError, match="loses spaces"):
        space.rows(["the cat"])


def test_text_outside_the_vocabulary_is_reported(tmp_path, capsys):
    Workspace(tmp_path, tokenizer={"kind": "pieces"}).rows(["the cat", "<unk>", "猫"])
    assert "1 of 3 rows have text that the tokenizer knows only as <unk>" in capsys.readouterr().err


@pytest.mark.soak
def test_a_launch_imports_transformers_only_to_render_chats_that_are_not_cached(tmp_path):
    space = Workspace(tmp_path)
    space.rows([chat("Q", "A")], "sft")
    plain = save_rows(tmp_path / "plain.jsonl", ["the cat"])
    program = (
        "import sys; from conf.compose import compose\n"
        "from toolkit.inputs.check import check_inputs\n"
        "keys = ['algorithm=sft', 'models.actor.path=model']\n"
        "check_inputs(compose([*keys, 'data.path=rows.jsonl', 'cache_dir=cache']))\n"
        f"check_inputs(compose([*keys, 'data.path={plain.name}', 'cache_dir=empty']))\n"
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    root = str(Path(reading.__file__).parents[1])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r})\n{program}"]
    assert subprocess.check_output(command, text=True, cwd=tmp_path) == "set()\n"


# Where release 0.1.0 put these rows in the cache, with the built-in tiny model.
OLD_ROWS, OLD_ENTRY = (
    [{"context": "a b", "question": "c", "answer": "d"}],
    "fe5ac20bdd6596e35d340ba27192c340",
)


def test_a_first_release_run_is_told_when_only_the_tokenizing_changed(tmp_path, monkeypatch):
    space = Workspace(tmp_path)

    def told(data, **keys):
        checked = space.check("sft", data, models__actor__path=None, **keys)
        assert len(Rows(checked.inputs.data)) == 1
        before = replace(checked.inputs, data=f"/gone/data/{OLD_ENTRY}", end_tokens=[2])
        return tokenized_anew(before, checked.inputs, checked.config)

    assert "rows.jsonl is unchanged" in told(OLD_ROWS, data__template_date="2024-03-09")
    assert told([OLD_ROWS[0] | {"answer": "e"}]) is None
    assert told(OLD_ROWS, data__as_chat=True) is None
    assert told(OLD_ROWS, data__chat_template_kwargs={"enable_thinking": False}) is None
    # As where two files name different end tokens, and transformers takes the other one.
    monkeypatch.setattr(reading, "find_end_tokens", lambda *_: [1, 2])
    assert "rows.jsonl is unchanged" in told(OLD_ROWS)


def test_tools_and_variables_may_be_spelled_as_pandas_writes_them(space):
    row = {
        "messages": calling(),
        "tools": TOOLS,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    printed = {name: repr(value) for name, value in row.items()}
    first, second = (whole(space, space.rows([r], "sft", **under("qwen3"))) for r in (row, printed))
    assert first == second and "<tools>" in first


def test_a_template_of_another_family_draws_a_warning(tmp_path, capsys):
    space = Workspace(tmp_path)
    space.rows([chat("Q", "A")], "sft")
    assert "own family" not in capsys.readouterr().err
    space.rows([chat("Q", "A")], "sft", **under("llama3_1"))
    assert "own family" in capsys.readouterr().err
