"""Puts the same records into each container that sat reads."""

import csv
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

CONTAINERS = ("jsonl", "json", "json.gz", "csv", "parquet", "feather", "stream", "saved", "list", "dataset")


def stored(rows, container, stem="data"):
    """Return a source that holds `rows`: the name of a file or folder that is written, a list, or a `Dataset`."""
    path = Path(f"{stem}.{'arrow' if container == 'stream' else container}")
    names = list(dict.fromkeys(name for row in rows for name in row))
    if container == "list":
        return rows
    if container == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif container == "json":
        path.write_text(json.dumps(rows, indent=2))
    elif container == "json.gz":
        path.write_bytes(gzip.compress(json.dumps(rows).encode()))
    elif container == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    else:
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
        if container == "parquet":
            pq.write_table(table, path, row_group_size=33)
        elif container in ("feather", "stream"):
            new_writer, compression = (pa.ipc.new_file, "lz4") if container == "feather" else (pa.ipc.new_stream, None)
            with new_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
                writer.write_table(table, max_chunksize=33)
        else:
            dataset = pytest.importorskip("datasets").Dataset(table)
            if container == "dataset":
                return dataset
            dataset.save_to_disk(path)
    return str(path)


def _cell(value):
    return json.dumps(value) if isinstance(value, list | dict) else value
