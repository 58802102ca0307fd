import csv
import gzip
import io
import json
from decimal import Decimal
from itertools import product

import pyarrow
import pyarrow.parquet
import pytest

from conf.errors import InputError
from conf.sections import Data
from runtime.data import json_rows, source
from runtime.data.files import read_rows
from tests.support.data import Workspace, chat, save_rows
from tests.support.shared import ROOT, shared_data

ROWS = [
    {"prompt": 'Say "café", twice; slowly', "answer": "1,5"},
    {"prompt": "two\nlines", "answer": "007"},
    {"prompt": "=1+1\u2028", "answer": ""},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def read(space, name, content, **keys):
    path = space.folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return space.rows(path, **keys)


SAVED = {
    "mark.jsonl": LINES.encode("utf-8-sig"),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "no-last-newline.jsonl": LINES[:-1],
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16-unmarked.jsonl": LINES.encode("utf-16-be"),
    "utf32.jsonl": LINES.encode("utf-32"),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "pandas.json": json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]}),
    "plain.csv": table(),
    "UPPER.CSV": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "crlf.csv": table().replace("\n", "\r\n"),
    "semicolons.csv": table(";"),
    "hinted.csv": "sep=;\n" + table(";"),
    "titled.csv": "My prompts, May\n,\n\n" + table() + ",\n\n",
    "tabs.tsv": table("\t"),
    "excel-unicode.txt": table("\t").encode("utf-16"),
    "header-case.csv": table(header=(" PROMPT ", "answer")),
    "titled-like-a-column.csv": "Prompts,\n,\n" + table(),
    "two-row-header.csv": "Given,Wanted\n" + table(),
    "utf32-unmarked.jsonl": LINES.encode("utf-32-le"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(space, name):
    rows = read(space, name, SAVED[name])
    assert [space.decode(rows.prompt(n)[1:]) for n in range(len(rows))] == [
        row["prompt"] for row in ROWS
    ]
    assert rows.fingerprint == space.rows(ROWS).fingerprint


def lines_of(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table_of(rows, above="", end="", delimiter=",", **options):
    """With `end`, each row ends in a delimiter."""
    text, extra = io.StringIO(), [""] * len(end)
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([*row, *extra] for row in [rows[0], *(each.values() for each in rows)])
    return above + text.getvalue()


def columns_of(rows, column=list):
    return json.dumps({name: column(row[name] for row in rows) for name in rows[0]})


EXAMPLE = (ROOT / "examples/short_definitions/train.txt").read_text().splitlines()[:3]
SAMPLES = {
    "completions": ROWS,
    "one column": [{"text": line} for line in EXAMPLE],
    "other scripts": [{"question": q, "level": "上"} for q in ("Что?", "何か 🙂", "e\u0301\xa0 ")],
    "alpaca": [{"instruction": " Add.", "input": i, "output": "3"} for i in ("", "1|2\t0")],
    "pairs": [{"id": str(n), "chosen": f"Q {n}", "rejected": "Q no"} for n in range(2)],
    "chat": [{"messages": json.dumps(chat(row["prompt"], "Yes."))} for row in ROWS],
}
FORMS = {
    "rows.jsonl": lambda rows: lines_of(rows, ensure_ascii=False),
    "escaped.ndjson": lines_of,
    "indented.jsonl": lambda rows: lines_of(rows, indent=2),
    "joined.jsonl": lambda rows: lines_of(rows[:1]) + "\ufeff" + lines_of(rows[1:]),
    "no-suffix": lines_of,
    "array.json": lambda rows: json.dumps(rows, indent="\t", ensure_ascii=False),
    "last-comma.json": lambda rows: json.dumps(rows)[:-1] + ",]",
    "wrapped.json": lambda rows: json.dumps({"version": 1.0, "data": rows}),
    "columns.json": columns_of,
    "pandas.json": lambda rows: columns_of(rows, lambda cells: dict(enumerate(cells))),
    "rows.csv": table_of,
    "QUOTED.CSV": lambda rows: table_of(rows, quoting=csv.QUOTE_ALL),
    "semicolons.csv": lambda rows: table_of(rows, "sep=;\n", ";", ";"),
    "bars.csv": lambda rows: table_of(rows, end="|", delimiter="|"),
    "titled.csv": lambda rows: table_of(rows, "Our rows, May\n\n"),
    "commented.csv": lambda rows: table_of(rows, "# Exported: May 1, noon\n# By: hand\n"),
    "rows.tsv": lambda rows: table_of(rows, delimiter="\t"),
    "tabs.txt": lambda rows: table_of(rows, end="\t", delimiter="\t"),
}
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
ENDINGS = (("\n", "\n"), ("\r\n", "\r\n\r\n"), ("\r", ""))


@pytest.mark.parametrize("form", FORMS)
def test_every_sample_gives_its_rows_in_every_encoding_and_line_end(tmp_path, form):
    path = tmp_path / form
    for rows, encoding, (newline, last) in product(SAMPLES.values(), ENCODINGS, ENDINGS):
        content = (FORMS[form](rows).rstrip("\n").replace("\n", newline) + last).encode(encoding)
        for saved in (content, gzip.compress(content)):
            path.write_bytes(saved)
            assert [row for _, row in read_rows(path, Data())] == rows, content


def test_a_byte_order_mark_overrides_the_named_encoding(space):
    rows = read(space, "new.csv", "prompt\ncafé\n".encode("utf-8-sig"), data__encoding="cp1252")
    assert rows.record(0).prompt == "café"


@pytest.mark.parametrize("number", ["1.10", "2.50e3", "1E5", "0.1234567890123456789", "7"])
def test_an_unquoted_answer_is_learned_as_typed(space, number):
    rows = read(space, "sums.jsonl", f'{{"prompt": "=", "answer": {number}}}', algorithm="sft")
    assert space.learned(rows) == f"{number}</s>"
    assert rows.record(0).columns == {"answer": json.loads(number)}


@pytest.mark.parametrize(
    "content",
    [
        "id,kind,body\n1,question,Why?\n2,remark,So.\n",
        "Art,Inhalt\nquestion,Warum\nremark,So\n",
        ",kind,body\n0,,Well.\n1,Question,Why\n2,remark,So.\n",
        "kind,body\r\r\nquestion,Why\r\r\nremark,So\r\r\n",
        "id,kind,body\n1,remark,So.\n\n2,question,Why?\n3,remark,So.\n",
        "word\napple\nquestion\npear\n",
        "id;body\n1;a claim, question, or order\n2;this, that, more\n",
        'id,body\n1,"Read this.\n\nQuestion\nWhy"\n',
    ],
)
def test_a_cell_that_looks_like_a_column_name_makes_no_header(space, content):
    with pytest.raises(InputError, match=r"no column holds a prompt; .*data\.prompt_key"):
        read(space, "table.csv", content)


@pytest.mark.parametrize(
    "header", ["prompt,ground_truth", "prompt,id", "prompt,answer,#", "question,answer,Cost [$]"]
)
def test_a_header_of_usual_names_is_found_below_a_full_row_of_titles(space, header):
    more = ",x" * (header.count(",") - 1)
    rows = read(space, "table.csv", f"Given,Wanted{more}\n{header}\nWhy?,1{more}\n")
    assert (len(rows), rows.record(0).prompt) == (1, "Why?")


def test_a_single_column_of_prompts_may_have_a_title(space):
    rows = read(space, "table.csv", "For May\nPrompt\nWhy?\n")
    assert (len(rows), rows.record(0).prompt) == (1, "Why?")


def test_a_line_that_may_be_the_header_is_named_with_the_setting_that_makes_it_one(space):
    content = "Given,About\nPrompt,level\nWhy?,1\n"
    with pytest.raises(InputError, match=r"line 2 .*header, set data\.prompt_key=Prompt\."):
        read(space, "table.csv", content)
    assert read(space, "table.csv", content, data__prompt_key="Prompt").record(0).prompt == "Why?"


@pytest.mark.parametrize("start", ["一个", "Что", "何か", "é€", "말해"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_read_or_refused_with_the_setting_that_reads_it(
    tmp_path, start, encoding
):
    path, prompts = tmp_path / "prompts.txt", [f"{start} 1 + 1?", "2 + 2?"]
    path.write_bytes("\n".join(prompts).encode(encoding))
    try:
        rows = list(read_rows(path, Data()))
    except InputError as error:
        assert "data.encoding" in str(error) and "utf-16" in str(error)
        rows = list(read_rows(path, Data(encoding=encoding)))
    assert [row for _, row in rows] == prompts


def test_naming_the_column_settles_which_line_is_the_header(space):
    content = "Art,Inhalt\nquestion,Warum\nremark,So\n"
    for key, prompts in (("Inhalt", ["Warum", "So"]), ("question", ["remark"])):
        rows = read(space, "table.csv", content, data__prompt_key=key)
        assert [rows.record(n).prompt for n in range(len(rows))] == prompts


@pytest.mark.parametrize("cell", ['"Stop" means what?', '"Open and never closed'])
def test_a_tsv_whose_quotes_are_text_is_read_by_the_setting_that_its_error_names(space, cell):
    content = f"prompt\tanswer\n{cell}\t1\nnext\t2\n"
    with pytest.raises(InputError, match=r"line 2: .*quote.*data\.format=unquoted_tsv"):
        read(space, "raw.tsv", content)
    rows = read(space, "raw.tsv", content, data__format="unquoted_tsv")
    assert [rows.record(n).prompt for n in range(len(rows))] == [cell, "next"]


def test_rows_inside_one_object_may_come_to_69_megabytes(tmp_path):
    path, row = tmp_path / "large.json", json.dumps({"prompt": "a" * 69_000})
    path.write_text('{"data": [' + ",".join([row] * 1000) + "]}")
    assert [len(row["prompt"]) for _, row in read_rows(path, Data())] == [69_000] * 1000


def test_one_object_over_the_limit_is_told_which_forms_have_none(space, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"line 1: .*one object.*JSON Lines or as a bare array"):
        read(space, "large.json", json.dumps({"data": ROWS * 30}))
    assert len(read(space, "large.json", json.dumps(ROWS * 30))) == 90


def test_a_column_of_objects_is_not_taken_for_the_rows(space):
    columns = {"prompt": ["A?", "B?"], "extra_info": [{"question": "a"}, {"question": "b"}]}
    assert read(space, "columns.json", json.dumps(columns)).record(1).prompt == "B?"


def tool_row(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    properties = {each: {"type": "string"} for each in arguments}
    return {
        "messages": [*chat("Go."), {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"name": name, "parameters": {"properties": properties}}],
        "chat_template_kwargs": {name: True},
    }


TOOL_ROWS = [tool_row("weather", city="Oslo"), tool_row("add", a=1, b=[2]), tool_row("now")]


@pytest.mark.parametrize("writer", ["pyarrow", "datasets", "datasets with the JSON type"])
def test_parquet_gives_no_row_the_fields_of_the_others(tmp_path, writer):
    path = tmp_path / "tools.parquet"
    if writer == "pyarrow":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(TOOL_ROWS), path)
    else:
        import datasets

        each = datasets.Json()
        kinds = {"messages": datasets.List(each), "tools": each, "chat_template_kwargs": each}
        features = datasets.Features(kinds) if "JSON" in writer else None
        dataset = datasets.Dataset.from_list(TOOL_ROWS, features)
        dataset.to_parquet(path)
        dataset.save_to_disk(tmp_path / "saved")
        assert [row for _, row in read_rows(tmp_path / "saved", Data())] == TOOL_ROWS
    assert [row for _, row in read_rows(path, Data())] == TOOL_ROWS


def save_parquet(space, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), space.folder / "rows.parquet")
    return space.folder / "rows.parquet"


def test_parquet_keeps_the_nulls_of_a_reward_column_and_the_digits_of_a_decimal(space):
    scores = pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    columns = {"answer": [Decimal("1.10")] * 2, "info": [{"x": 1}, {"y": 2}], "scores": scores}
    rows = space.rows(save_parquet(space, prompt=["=", "="], **columns), "sft")
    assert space.learned(rows) == "1.10</s>"
    cells = rows.record(0).columns
    assert (cells["info"], cells["scores"]) == ({"x": 1, "y": None}, {"a": 1})


def test_parquet_keeps_the_nulls_in_a_list_that_only_a_reward_function_reads(space):
    tests = [{"input": "1", "output": None}, {"input": None, "output": "2"}]
    path = save_parquet(space, prompt=["="], tests=[tests], extra_info=[{"tests": tests}])
    cells = space.rows(path).record(0).columns
    assert cells["tests"] == cells["extra_info"]["tests"] == tests


@pytest.mark.parametrize(
    "column",
    [
        pyarrow.array([0, 2**31 - 1], pyarrow.date32()),
        pyarrow.array([0, -(2**60)], pyarrow.timestamp("us")),
        pyarrow.array([[0], [2**60]], pyarrow.list_(pyarrow.duration("s"))),
        pyarrow.array([b"a", b"caf\xe9"]).view(pyarrow.string()),
    ],
    ids=lambda column: str(column.type),
)
def test_a_parquet_value_that_python_cannot_hold_is_named_with_its_row(space, column):
    with pytest.raises(InputError, match=r"rows\.parquet row 2: .* in 'seen' cannot be read"):
        space.rows(save_parquet(space, prompt=["a", "b"], seen=column))


def test_parquet_gives_the_result_of_json_lines(space):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), space.folder / "rows.parquet")
    assert space.rows(space.folder / "rows.parquet").fingerprint == space.rows(ROWS).fingerprint


def test_plain_text_has_a_prompt_a_line(space):
    rows = read(space, "prompts.txt", "[aside] one, two\r\n\r\nprompt\n")
    assert [rows.record(n).prompt for n in range(len(rows))] == ["[aside] one, two", "prompt"]
    assert rows.record(1).place == "prompts.txt line 3"


def test_a_pattern_reads_its_files_in_order(space):
    save_rows(space.folder / "part-1.jsonl", ROWS[1:])
    save_rows(space.folder / "part-0.jsonl", ROWS[:1])
    assert space.rows(space.folder / "part-*.jsonl").fingerprint == space.rows(ROWS).fingerprint


def test_a_named_encoding_is_used(space):
    rows = read(space, "old.csv", "prompt\ncafé €\n".encode("cp1252"), data__encoding="cp1252")
    assert rows.record(0).prompt == "café €"


@pytest.mark.parametrize("text", [repr, json.dumps])
def test_a_cell_may_spell_out_messages(space, text):
    cell = text(chat("it's me")).replace('"', '""')
    assert read(space, "chat.csv", f'prompt\n"{cell}"\n').record(0).prompt == chat("it's me")


@pytest.mark.parametrize("chunk", [1, 7, 40])
@pytest.mark.parametrize("name", ["array.json", "blank-lines.jsonl"])
def test_json_is_the_same_wherever_the_buffer_ends(tmp_path, monkeypatch, name, chunk):
    whole = list(json_rows.json_rows(io.StringIO(SAVED[name]), tmp_path))
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    assert list(json_rows.json_rows(io.StringIO(SAVED[name]), tmp_path)) == whole
    assert [row for _, row in whole] == ROWS


GOOD = '{"prompt": "a"}\n'
BAD = {
    "empty.jsonl": ("", "has no rows"),
    "header-only.csv": ("prompt,answer\n", "has no rows"),
    "null.jsonl": (GOOD + '{"prompt": null}', "line 2: 'prompt' is null or missing"),
    "missing.jsonl": (GOOD + '\n{"text": "a"}', "line 3: 'prompt' is null or missing"),
    "blank.jsonl": (GOOD + '{"prompt": " "}', "line 2: the prompt .* is empty"),
    "blank.csv": ("prompt,answer\na,1\n,2\n", "line 3: the prompt .* is empty"),
    "one-blank.csv": ('prompt\na\n""\n', "line 3: the prompt .* is empty"),
    "number.jsonl": (GOOD + '{"prompt": 5}', "line 2: 'prompt' must be text"),
    "scalar.jsonl": (GOOD + "5", "line 2: a row must be an object"),
    "unclosed.jsonl": (GOOD + '{"prompt": "a"\n' + GOOD, "line 2: not valid JSON"),
    "cut.json": ('[\n{"prompt": "a"},\n{"prompt": "b"}', "line 3: .* cut short"),
    "in-array.json": ('[\n{"prompt": "a"},\n{"prompt": ""}]', r"line 3 \(row 2\): the prompt"),
    "half.jsonl": (GOOD + '{"prompt": "\\ud83d"}', "line 2: .* half of a character"),
    "latin.jsonl": (GOOD.encode() + b'{"prompt": "caf\xe9"}', "line 2: the byte 0xe9.*encoding"),
    "latin.csv": (b"prompt\na\ncaf\xe9\n", "line 3: the byte 0xe9.*data.encoding"),
    "deep.jsonl": (GOOD + '{"prompt": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "line 2: .*nested"),
    "deeper.jsonl": ('{"x":' * 100_000, "line 1: .*nested over 64"),
    "columns.csv": ("act,body\na,b\n", "no column holds a prompt; there are 'act', 'body'"),
    "twice.csv": ("prompt,prompt\na,b\n", "line 1: the header names 'prompt' twice"),
    "comma.csv": (
        'prompt,answer\n"a\nb",1\nwell, now,2\n',
        "line 4: .* 2 cells and this row has 3",
    ),
    "quote.csv": ('prompt,answer\na,1\n"open,2\nb,3\n', "line 3: .*quote"),
    "sheet.xlsx": (b"PK\x03\x04rest", "save the sheet as CSV"),
    "pointer.parquet": ("version https://git-lfs.example/spec/v1", "git lfs pull"),
    "cut.parquet": (b"PAR1 and no more", "cannot be read as Parquet"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}]}', "line 1: .*role 'usr'"),
    "image.jsonl": ('{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "not text"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_place_and_cause(space, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(space, name, content)
    assert not list((space.folder / "cache/data").iterdir())


@pytest.mark.parametrize("name", ["large.jsonl", "large.txt"])
def test_a_row_over_the_size_limit_is_refused(space, monkeypatch, name):
    for module in (source, json_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 2: the row is over the limit"):
        read(space, name, '"a"\n"' + "b" * 2000)


def test_a_missing_file_is_named_with_the_nearest_one(space):
    save_rows(space.folder / "train.jsonl", ROWS)
    with pytest.raises(InputError, match=r"no such file\. Did you mean train\.jsonl"):
        space.rows(space.folder / "trian.jsonl")


@pytest.mark.parametrize(
    ("name", "count", "algorithms"),
    [
        ("formats/alpaca_identity.json", 91, ["ppo", "sft"]),
        ("formats/oasst_prompts_250.jsonl", 250, ["ppo"]),
        ("formats/prompts.csv", None, ["ppo"]),
        ("formats/sharegpt_dummy_conversation.json", 500, ["ppo", "sft"]),
        ("formats/toy_chat_fine_tuning.jsonl", 5, ["ppo", "sft"]),
        ("formats/verl_gsm8k_test.parquet", 1319, ["ppo"]),
        ("gsm8k/test.jsonl", 1319, ["ppo", "sft"]),
        ("preference/oasst_pairs.jsonl", 207, ["ppo", "sft", "dpo"]),
    ],
)
def test_public_files_are_read_as_they_are(tmp_path, name, count, algorithms):
    path, space = shared_data(name), Workspace(tmp_path, max_position_embeddings=32768)
    count = count or len(list(csv.DictReader(path.read_text().splitlines())))
    for algorithm in algorithms:
        assert len(space.rows(path, algorithm, data__max_prompt_tokens=16384)) == count
