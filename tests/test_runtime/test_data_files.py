import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from conf.errors import InputError
from runtime.data import json_rows, source
from tests.support.data import Workspace, chat, save_rows
from tests.support.shared import shared_data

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
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(space, name):
    rows = read(space, name, SAVED[name])
    assert [space.decode(rows.prompt(n)[1:]) for n in range(len(rows))] == [
        row["prompt"] for row in ROWS
    ]
    assert rows.fingerprint == space.rows(ROWS).fingerprint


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
