"""Parquet, Arrow and padded matrices."""

import json
import random

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from safetensors.numpy import save_file

LENGTHS = [3, 8, 1, 5, 2, 8]
TEXTS = ["wörd " * length for length in LENGTHS]
MASK = (numpy.arange(8) < numpy.array(LENGTHS)[:, None]).astype("int64")
IDS = numpy.arange(100, 148).reshape(6, 8)
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": ""}] for text in TEXTS]
COLUMNS = {
    "text": {"id": range(6), "text": TEXTS, "image": [b"\xff\xd8"] * 6},
    "large": {"body": pyarrow.array(TEXTS, pyarrow.large_string())},
    "dictionary": {"body": pyarrow.array(TEXTS).dictionary_encode()},
    "nested": {"doc": [{"n": 1, "inner": {"body": text}} for text in TEXTS]},
    "words": {"tokens": [text.split() for text in TEXTS], "ner_tags": [[0] * n for n in LENGTHS]},
    "ids": {"input_ids": [[7] * length for length in LENGTHS], "labels": [[1]] * 6},
    "masked": {"input_ids": IDS.tolist(), "attention_mask": MASK.astype(bool).tolist()},
    "padded": {"input_ids": pyarrow.array((IDS * MASK).tolist(), pyarrow.list_(pyarrow.uint16(), 8))},
    "chat": {"messages": CHATS},
    "sharegpt": {"conversations": [[{"from": "human", "value": text}] for text in TEXTS]},
    "stringified": {"messages": [json.dumps(chat) for chat in CHATS]},
}


def save(table, path, compression=None):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, compression=compression, row_group_size=4)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=len) + "\n" for row in table.to_pylist()))
    else:
        new = pyarrow.ipc.new_file if path.suffix == ".feather" else pyarrow.ipc.new_stream
        with new(path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, max_chunksize=4)
    return path


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_kind_of_column_in_every_format(scan, project, kind):
    table = pyarrow.table(COLUMNS[kind])
    files = [save(table, project / f"a.{ending}") for ending in ("parquet", "arrow", "feather", "jsonl")]
    done = scan(*files)
    assert (done.lengths, done.summary["malformed"]) == (LENGTHS * 4, [])
    assert done.summary["unit"] == ("tokens" if "input_ids" in table.column_names else "words")
    assert done.summary["outliers"][2] == {"row": 7, "length": 8, "file": str(files[1]), "line": None}


def test_every_compression(scan, project):
    table = pyarrow.table({"text": TEXTS})
    for name in (
        "snappy.parquet",
        "zstd.parquet",
        "gzip.parquet",
        "lz4.parquet",
        "lz4.feather",
        "zstd.arrow",
    ):
        save(table, project / name, name.split(".")[0])
    assert scan(".").lengths == LENGTHS * 6


def test_nulls_at_any_level_keep_their_numbers(scan, project):
    table = pyarrow.table({"doc": [None] * 300 + [{"text": None}, {"text": "a b"}]})
    done = scan(save(table, project / "a.parquet"), save(table, project / "a.arrow"))
    assert (done.lengths, done.summary["null_rows"]) == (([0] * 301 + [2]) * 2, 602)


def test_a_saved_dataset_is_read_without_its_side_files_and_caches(scan, project):
    import datasets

    splits = {"train": {"text": TEXTS}, "test": {"text": ["one"]}}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_dict(rows) for name, rows in splits.items()})
    splits.save_to_disk(project / "saved", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(project / "saved/train").map(lambda row: {"text": "changed"})
    assert list(project.glob("saved/train/cache-*.arrow"))
    assert scan("saved/train").lengths == LENGTHS
    assert scan("saved").lengths == [*LENGTHS, 1]


@pytest.mark.parametrize(
    ("pad", "side", "dtype", "order"),
    [
        (0, "right", "<i8", "C"),
        (1, "left", ">i4", "C"),
        (50256, "right", "<u2", "F"),
        (-100, "left", "<i2", "C"),
    ],
)
def test_padding_is_inferred_and_named(scan, project, pad, side, dtype, order):
    matrix = numpy.where(MASK, IDS, pad)[:, :: 1 if side == "right" else -1]
    numpy.save(project / "ids.npy", numpy.array(matrix, dtype, order=order))
    done = scan("ids.npy")
    assert (done.lengths, done.summary["padding"]) == (LENGTHS, {"id": pad, "side": side})
    assert f"id {pad} on the {side}" in done.out


def test_the_pad_id_can_be_given_or_turned_off(scan, project):
    numpy.save(project / "ids.npy", IDS * MASK)
    assert scan("ids.npy", "--pad-id", "none").lengths == [8] * 6
    assert scan("ids.npy", "--pad-id", "115").lengths == [8, 7, 8, 8, 8, 8]


def test_a_mask_is_preferred(scan, project):
    numpy.save(project / "input_ids.npy", IDS)
    numpy.save(project / "attention_mask.npy", MASK.astype("float32"))
    save_file({"input_ids": IDS, "attention_mask": MASK, "labels": IDS}, project / "z.safetensors")
    assert scan(".").lengths == LENGTHS * 2


@pytest.mark.parametrize(
    ("array", "message"),
    [(IDS.ravel(), "2 axes"), (IDS / 2, "floats"), (numpy.array([[1], [1, 2]], object), "plain numbers")],
)
def test_other_arrays_are_refused(scan, project, array, message):
    numpy.save(project / "a.npy", array)
    assert message in scan("a.npy").err


@pytest.mark.parametrize("ending", ["parquet", "arrow", "feather", "npy", "safetensors"])
def test_damaged_files_give_a_message_and_never_a_crash(scan, project, ending):
    path = project / f"a.{ending}"
    savers = {"npy": lambda: numpy.save(path, IDS), "safetensors": lambda: save_file({"ids": IDS}, path)}
    savers.get(ending, lambda: save(pyarrow.table(COLUMNS["chat"]), path))()
    whole, dice = path.read_bytes(), random.Random(0)
    path.write_bytes(whole[:-30])
    assert "damaged or cut short" in scan(path).err
    for _ in range(6):
        damaged = bytearray(whole)
        for _ in range(4):
            damaged[dice.randrange(8, len(whole))] = dice.choice([0x7F, 0xFF])
        path.write_bytes(damaged)
        assert "panicked" not in scan(path, saves=False).err
