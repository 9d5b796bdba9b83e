"""What the cache's tests share."""

import collections
import contextlib
import io
import json
from pathlib import Path

import feedline as fl
import numpy as np
from feedline._cli import main

INT = fl.Spec((), np.int64)
Outcome = collections.namedtuple("Outcome", "status out err")


def command(*arguments):
    """Runs `feedline cache ...` in this process."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            status = main(["cache", *map(str, arguments)])
        except SystemExit as refusal:
            status = refusal.code
    return Outcome(status, out.getvalue(), err.getvalue())


def listing(folder):
    return json.loads(command("ls", "--json", folder).out)


def numbers(count):
    return fl.Dataset.from_generator(lambda: iter(range(count)), element_spec=INT)


def entry_of(folder, key=""):
    (entry,) = Path(folder).glob(f"key-{key}-*" if key else "*")
    return entry


def segments(folder):
    """Those that hold rows."""
    return sorted(path for path in Path(folder).glob("*/*.seg") if not path.name.startswith("table-"))


def replace(path, content):
    """Writes a new file, since a dropped iterator's thread may still have the old one mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def flip(path, at, bits=1):
    content = bytearray(path.read_bytes())
    content[at] ^= int(bits)
    replace(path, content)


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def with_checksum(data):
    return data + crc32c(data).to_bytes(4, "little")


def rewrite_json(path, **changes):
    """Changes fields of a manifest or an index, and gives it a matching checksum."""
    fields = json.loads(path.read_bytes()) | changes
    del fields["crc32c"]
    body = json.dumps(fields, separators=(",", ":"))[1:].encode() + b"\n"
    path.write_bytes(b'{"crc32c":"%08x",' % crc32c(body) + body)
