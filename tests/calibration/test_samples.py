"""Files of calibration text and of prompts, as people and libraries save them."""

import csv
import gzip
import io
import json
import random

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import ipc, parquet

from shardwright import InputError
from shardwright.sources import records, samples
from shardwright.storage import locate, open_store

TEXTS = [
    'Un café, "s\'il vous plaît"; merci.\nA second line\tand a tab.',
    "plain words " * 50 + ".",
]
ROWS = [{"id": n, "text": text} for n, text in enumerate([TEXTS[0], None, TEXTS[1], ""])]
IDS = list(range(3, 203))
CHAT = [{"role": "user", "content": TEXTS[0]}, {"role": "assistant", "content": TEXTS[1]}]


def read(folder, content, name="text.jsonl", tokens=1000):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return samples.read_samples(locate(folder / name), tokens)


def lines(rows, **settings):
    return "".join(json.dumps(row, **settings) + "\n" for row in rows).encode()


def table(rows, **settings):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), **settings)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue().encode()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


def as_arrow(rows):
    whole = pyarrow.Table.from_pylist(rows)
    with ipc.new_stream(out := io.BytesIO(), whole.schema) as writer:
        writer.write_table(whole, max_chunksize=1000)
    return out.getvalue()


FORMS = {
    "a.JSONL": lines,
    "lines.txt": lines,
    "windows": lambda rows: b"\xef\xbb\xbf" + lines(rows).replace(b"\n", b"\r\n\r\n"),
    "capitals.json": lambda rows: lines(rows).replace(b'"text"', b'"input_ids": null, "Text"'),
    "nan.jsonl": lambda rows: lines(rows).replace(b"null", b"NaN"),
    "jq.json": lambda rows: lines(rows, indent=2),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "indented": lambda rows: json.dumps(rows, indent="\t", ensure_ascii=False).encode(),
    "strings.json": lambda rows: json.dumps([row["text"] for row in rows]).encode(),
    "a.jsonl.gz": lambda rows: gzip.compress(lines(rows), 1),
    "a.csv": table,
    "table.txt": table,
    "excel.csv": lambda rows: b"\xef\xbb\xbfsep=;\r\n" + table(rows, delimiter=";"),
    "a.tsv.gz": lambda rows: gzip.compress(table(rows, delimiter="\t"), 1),
    "a.parquet": as_parquet,
    "a.arrow": as_arrow,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_samples(tmp_path, name):
    assert read(tmp_path, FORMS[name](ROWS), name) == TEXTS


@pytest.mark.parametrize(
    "name", ["a.JSONL", "array.json", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow", "prose"]
)
def test_little_more_is_read_than_is_kept(tmp_path, name, monkeypatch):
    generator = random.Random(0)
    rows = [{"text": generator.randbytes(150).hex()} for _ in range(40_000)]
    content = FORMS.get(name, lambda rows: " ".join(row["text"] for row in rows))(rows)
    store, sizes = type(open_store(locate(tmp_path))), []
    read_into = store.read_into
    monkeypatch.setattr(store, "read_into", lambda *a: sizes.append(len(a[-1])) or read_into(*a))
    found = read(tmp_path, content, name, tokens=20_000)
    kept = "".join(found).replace(" ", "")
    assert len(kept) > 300_000
    assert "".join(row["text"] for row in rows).startswith(kept)
    assert sum(sizes) < len(content) / 4


@pytest.mark.parametrize("form", [lines, as_parquet, table])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [0, *IDS, 0], "attention_mask": [0, *[1] * 200, 0]}, IDS),
        ({"input_ids": [*IDS, *[2] * 300]}, [*IDS, 2]),
        ({"prompt": TEXTS[0], "completion": TEXTS[1]}, "".join(TEXTS)),
        ({"instruction": TEXTS[0], "input": "", "output": TEXTS[1]}, "\n\n".join(TEXTS)),
        ({"answer": TEXTS[1], "question": TEXTS[0]}, "\n\n".join(TEXTS)),
        ({"article": TEXTS[1], "highlights": "short"}, TEXTS[1]),
    ],
)
def test_records(tmp_path, form, record, expected):
    assert read(tmp_path, form([record]), "a.csv" if form is table else "a") == [expected]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {
            "conversations": [
                {"from": "human", "value": TEXTS[0]},
                {"from": "gpt", "value": TEXTS[1]},
            ]
        },
        {
            "messages": [
                m | {"content": [{"type": "image"}, {"type": "text", "text": m["content"]}]}
                for m in CHAT
            ]
        },
    ],
)
def test_chats(tmp_path, record):
    assert read(tmp_path, lines([record])) == [CHAT]


def test_prose_and_tables_that_quote_nothing(tmp_path):
    prose = f"\ufeff{{one\r\n\r\n{TEXTS[1]}\r\n"
    assert read(tmp_path, prose, "a.md") == [f"{{one\n\n{TEXTS[1]}"]
    texts = ['"Stop," she said.', TEXTS[1]]
    assert read(tmp_path, "sentence\tlabel\n" + "\t1\n".join(texts), "a.tsv") == texts
    spaced = f'id, text\n1, "One, two"\n2, {TEXTS[1]}'
    assert read(tmp_path, spaced, "a.csv") == ["One, two", TEXTS[1]]
    assert read(tmp_path, f"text\nOne, two\n{TEXTS[1]}", "a.csv") == ["One, two", TEXTS[1]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b" \n", "a.txt", "holds no text"),
        (b'{"text": null}', "a", "holds no text"),
        (b"Hello", "a.txt", r"too little text: about 2 token\(s\). It needs at least 128"),
        (b"a" + b" " * 5000 + b"few words", "a.txt", "too little text"),
        (b"ha" * 5000, "a.txt", "one thing, repeated"),
        (lines([{"input_ids": IDS, "attention_mask": [1] + [0] * 199}]), "a", "about 1 token"),
        (lines([{"input_ids": IDS, "attention_mask": [1]}]), "a", "attention_mask for each"),
        (TEXTS[1].encode("utf-16"), "a.txt", "not UTF-8.*Save it as UTF-8"),
        (TEXTS[1].encode("utf-16-le"), "a.txt", "not UTF-8"),
        (gzip.compress(lines(ROWS))[:-20], "a.gz", "is damaged"),
        (as_parquet(ROWS)[:-20], "a.parquet", "is damaged"),
        (as_parquet([{"body": "a"}]), "a.parquet", r"column called \"text\"; it has \['body'\]"),
        (b"version https://git-lfs.github.com/spec/v1\n", "a.parquet", "Git LFS pointer"),
        (b"words,kind\nHow are you?,question\n", "a.csv", "needs a header"),
        (b"id,text\n1,one, two\n", "a.csv", "line 2 has 3 cells"),
        (b'id,text\n1,a\n2,"open\n', "a.csv", "line 3 is no row"),
        (json.dumps(ROWS)[:-1], "a.json", "ends inside its array"),
        (lines(ROWS) + b'{"text": "a", }', "a", "line 5 is not valid JSON"),
        (b'{"body": "a"}', "a", r"line 1 needs \"text\".*it has \['body'\]"),
        (b'{"input_ids": [1, -1]}', "a", r"its input_ids is \[1, -1\]"),
        (b'{"messages": [{"role": "user"}]}', "a", "its messages is"),
        (b'{"text": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "a", "nested deeper"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals(tmp_path, content, name, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, name)


def test_limits(tmp_path, monkeypatch):
    assert read(tmp_path, lines([IDS]) + b"never parsed", tokens=128) == [IDS[:128]]
    with pytest.raises(InputError, match="--calibration-tokens is 1; it takes at least 128"):
        read(tmp_path, lines([IDS]), tokens=1)
    monkeypatch.setattr(records, "RECORD_CHARACTERS", 1000)
    with pytest.raises(InputError, match="line 1 is longer than the limit of 1,000"):
        read(tmp_path, lines([{"text": "a" * 300_000}]))
    monkeypatch.setattr(records, "FILE_CHARACTERS", 1_000_000)
    with pytest.raises(InputError, match="too little text in its first 1,000,000"):
        read(tmp_path, gzip.compress(b" " * 2_000_000), "a.gz")


@given(
    texts=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1)),
    name=st.sampled_from(sorted(FORMS.keys() - {"nan.jsonl", "capitals.json"})),
)
def test_any_text_survives_a_record(tmp_path_factory, texts, name):
    rows = [{"id": 1, "text": text} for text in (*TEXTS, *texts)]
    found = read(tmp_path_factory.getbasetemp(), FORMS[name](rows), name, tokens=10_000)
    assert found == [*TEXTS, *texts]
