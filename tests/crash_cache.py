"""Kills cache writers at random instants, and checks what they leave behind.

    python tests/crash_cache.py --kills 1000 --seed 0

Each round fills one entry, with waves of one to four forked writers that are killed by SIGKILL: after a
random time, or as soon as a file shows that they are sealing a segment or finishing the entry. Every writer
checks each row that it receives. A last wave is left alone, and must finish the entry without computing a
stored row again.

The seed fixes each round's choices, though not the scheduler's. `--round` repeats one round.
"""

import argparse
import collections
import contextlib
import dataclasses
import io
import json
import mmap
import os
import random
import select
import shutil
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import feedline as fl
import numpy as np
from feedline._cli import main as command_line

HANG = 30  # seconds
MODES = ("build", "in order", "shuffled", "windowed", "sharded", "bursts")
# Files that appear at the delicate moments. A temporary one may become any of the others.
TRIGGERS = (".tmp", ".seg", "table-", "manifest.json", "index.json")


@dataclasses.dataclass
class Plan:
    rows: int
    width: int
    streamed: bool
    ragged: bool

    def row(self, i):
        i = int(i)
        size = 1 + i * 7919 % self.width if self.ragged else self.width
        row = {"id": np.int64(i), "x": np.arange(size, dtype=np.int32) * 31 + i}
        return row | {"name": "é" * (i % 5) + str(i)} if self.ragged else row

    def spec(self):
        spec = {"id": fl.Spec((), np.int64), "x": fl.Spec((None if self.ragged else self.width,), np.int32)}
        return spec | {"name": fl.Spec((), str)} if self.ragged else spec


class Round:
    def __init__(self, rng, folder, tally):
        self.rng, self.folder, self.tally = rng, folder, tally
        # The widest rows make a segment take several writes.
        rows, width = rng.choice([(1, 3), (40, 3), (300, 50), (1000, 8), (60, 30_000)])
        self.plan = Plan(rows, width, streamed=rng.random() < 0.4, ragged=rng.random() < 0.5)
        self.computed = mmap.mmap(-1, rows)  # shared with the writers
        self.running = {}
        self.pause = rng.choice((0, 0.001, 0.003))  # lets writers overlap, and live to be killed

    # In the forked processes

    def compute(self, i):
        self.computed[int(i)] = 1
        if i % (1 + self.plan.rows // 20) == 0:
            time.sleep(self.pause)
        return self.plan.row(i)

    def dataset(self):
        source = fl.Dataset.range(self.plan.rows)
        if self.plan.streamed:
            source = fl.Dataset.from_generator(
                lambda: iter(range(self.plan.rows)), element_spec=fl.Spec((), np.int64)
            )
        return source.map(self.compute, element_spec=self.plan.spec()).cache(self.folder, key="crash")

    def check(self, ds, numbers):
        for row, number in zip(ds, numbers, strict=True):
            expected = self.plan.row(number)
            assert row.keys() == expected.keys()
            assert all(np.array_equal(row[key], expected[key]) for key in row), f"row {number} is {row}"

    def write(self, mode, seed, index, writers):
        ds, numbers = self.dataset(), fl.Dataset.range(self.plan.rows)
        if mode == "build":
            self.check(ds.build(), numbers)
        elif mode == "bursts":
            # Each stop seals a segment.
            for count in range(0, self.plan.rows, 1 + self.plan.rows // 7):
                self.check(ds.take(count), numbers.take(count))
            self.check(ds, numbers)
        elif mode == "windowed" and self.plan.streamed:
            rows = sorted(ds.shuffle(16, seed), key=lambda row: row["id"])
            self.check(rows, numbers)
        else:
            view = {
                "in order": lambda ds: ds,
                "shuffled": lambda ds: ds.shuffle(seed=seed),
                "windowed": lambda ds: ds.shuffle(16, seed),
                "sharded": lambda ds: ds.shard(writers, index),
            }[mode]
            self.check(view(ds), view(numbers))

    def read_back(self):
        for ds in (fl.Dataset.load(self.folder), self.dataset()):
            self.check(ds, range(self.plan.rows))

    # In the parent, which never iterates and so has no threads to fork

    def start(self, work, *arguments):
        ended, held = os.pipe()
        pid = os.fork()
        if pid == 0:
            try:
                work(*arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(held)
        self.running[pid] = ended
        return pid

    def has_ended(self, pid, within=0.0):
        return bool(select.select([self.running[pid]], [], [], within)[0])

    def reap(self, pid):
        os.close(self.running.pop(pid))
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def join(self, pid):
        assert self.has_ended(pid, HANG), "a process hangs"
        assert self.reap(pid) == 0, "a process failed"

    def start_writers(self, count):
        mode, seed = self.rng.choice(MODES), self.rng.randrange(100)
        modes = [mode] * count if self.rng.random() < 0.6 else self.rng.choices(MODES, k=count)
        pids = [self.start(self.write, mode, seed, index, count) for index, mode in enumerate(modes)]
        return pids, set(modes)

    def files(self):
        with contextlib.suppress(FileNotFoundError, IndexError):
            return set(os.listdir(self.folder / os.listdir(self.folder)[0]))
        return set()

    def cache(self, *arguments):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            assert command_line(["cache", *arguments, str(self.folder)]) == 0, out.getvalue()
        return out.getvalue()

    def stored_rows(self):
        """Those in published segments, read without feedline. A stream continues only its longest run."""
        runs = collections.defaultdict(list)
        for path in self.folder.glob("*/*.seg"):
            first, count, lineage, _ = path.name.split("-")
            if first == "mixed":
                content = path.read_bytes()
                rows, size, records = np.frombuffer(content[-48:-24], "<u8").tolist()
                at = -(-records // 8) * 8 + (8 * (rows + 1) if size == 2**64 - 1 else 0)
                runs[lineage] += np.frombuffer(content, "<u8", rows, at).tolist()
            elif first != "table":
                runs[lineage] += range(int(first), int(first) + int(count))
        return min(map(set, runs.values()), key=len, default=set())

    def kill_wave(self):
        rng = self.rng
        pids, _ = self.start_writers(rng.randint(1, 4))
        rng.shuffle(pids)
        for pid in pids:
            trigger, pause = rng.choice((None, None, ".tmp", *TRIGGERS)), rng.random() ** 2
            if trigger is None:
                self.has_ended(pid, pause * 0.06)
            else:
                before, wanted, deadline = self.files(), rng.choice((1, 1, 2, 3)), time.monotonic() + 0.08
                seen, wanted = set(), wanted if trigger in (".tmp", ".seg") else 1
                while len(seen) < wanted and time.monotonic() < deadline and not self.has_ended(pid):
                    seen |= {name for name in self.files() - before if trigger in name}
                self.has_ended(pid, pause * 0.001)
            if rng.random() < 0.1:
                self.join(pid)
                continue
            os.kill(pid, signal.SIGKILL)
            status = self.reap(pid)
            assert status in (0, -signal.SIGKILL), f"a writer ended with {status}"
            if status:
                self.tally["kills"] += 1
                self.tally[f"kills {self.phase()}"] += 1

    def phase(self):
        names = self.files()
        if "index.json" in names:
            return "after the index"
        if "manifest.json" not in names:
            return "before the manifest"
        if any(name.startswith("table-") for name in names) or len(self.stored_rows()) == self.plan.rows:
            return "while finishing"
        return "while writing"

    def play(self):
        self.folder.mkdir()
        for _ in range(6):
            self.kill_wave()
            self.cache("verify")
            if "index.json" in self.files():
                break
        self.pause = 0
        killed_late, stored = "index.json" in self.files(), self.stored_rows()
        self.computed[:] = bytes(self.plan.rows)
        pids, modes = self.start_writers(self.rng.randint(1, 4))
        for pid in pids:
            self.join(pid)
        if "sharded" in modes and len(modes) > 1:
            self.join(self.start(self.write, "build", 0, 0, 1))
        again = [row for row in sorted(stored) if self.computed[row]]
        assert not again, f"stored rows were computed again: {again[:10]}"
        assert "index.json" in self.files(), "the entry is not finished"

        self.computed[:] = bytes(self.plan.rows)
        self.join(self.start(self.read_back))
        assert not any(self.computed[:]), "a finished entry computed rows"
        self.cache("verify")
        (entry,) = json.loads(self.cache("ls", "--json"))
        assert entry["finished"] and entry["rows"] == self.plan.rows
        if killed_late:
            # Whoever finishes an entry clears it, and cannot clear up after a writer that dies later.
            self.cache("prune")
        assert not [name for name in self.files() if name.endswith(".tmp")], "temporary files remain"

    def close(self):
        for pid in list(self.running):
            os.kill(pid, signal.SIGKILL)
            self.reap(pid)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--round", type=int, help="play only this round")
    arguments = parser.parse_args()
    tally, root = collections.Counter(), Path(tempfile.mkdtemp(prefix="feedline-crash-"))
    while tally["kills"] < arguments.kills and not (tally["rounds"] and arguments.round is not None):
        number = tally["rounds"] if arguments.round is None else arguments.round
        current = Round(random.Random(f"{arguments.seed} {number}"), root / str(number), tally)
        try:
            current.play()
        except AssertionError as error:
            where = f"--seed {arguments.seed} --round {number}, {current.plan}, kept in {current.folder}"
            sys.exit(f"{error} ({where})")
        finally:
            current.close()
        shutil.rmtree(current.folder)
        tally["rounds"] += 1
    root.rmdir()
    print(json.dumps(dict(sorted(tally.items()))))


if __name__ == "__main__":
    main()
