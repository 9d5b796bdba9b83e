"""The `feedline` command."""

from __future__ import annotations

import argparse
import datetime
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from . import _core
from ._errors import FeedlineError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def _quantity(text: str, units: Mapping[str, int], example: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([a-z]*)", text.strip().lower())
    if not found or found[2] not in units:
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
    return round(float(found[1]) * units[found[2]])


def _age(text: str) -> datetime.timedelta:
    return datetime.timedelta(seconds=min(_quantity(text, _SECONDS, "30d, 12h or 90m"), 10**12))


def _size(text: str) -> int:
    return min(_quantity(text, _BYTES, "500GB or 2TiB"), 2**63)


def _show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def _printable(text: str) -> str:
    """Keys and names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _describe(entry: dict[str, Any]) -> list[str]:
    rows, total = entry["rows"], entry["total_rows"]
    if entry["problem"]:
        progress = "unusable"
    elif entry["finished"]:
        progress = f"{rows:,} rows, finished"
    else:
        progress = f"{rows:,} of {total:,} rows ({rows / total:.0%})" if total else f"{rows:,} rows so far"
    used = datetime.datetime.fromtimestamp(entry["last_use"]).strftime("%Y-%m-%d %H:%M")
    facts = {
        "key": entry["key"],
        "made by": " > ".join(entry["stages"]),
        "elements": entry["elements"],
        "problem": entry["problem"],
    }
    details = [f"  {label}: {value}" for label, value in facts.items() if value]
    return [entry["name"], f"  {progress}, {_show_size(entry['bytes'])}, last used {used}", *details]


def _ls(arguments: argparse.Namespace) -> tuple[list[str], int]:
    report = _core.list_entries(arguments.directory)
    lines = [line for entry in json.loads(report) for line in _describe(entry)]
    return [json.dumps(json.loads(report))] if arguments.json else lines or ["no entries"], 0


def _verify(arguments: argparse.Namespace) -> tuple[list[str], int]:
    lines, status = [], 0
    for entry in json.loads(_core.verify(arguments.directory, arguments.repair)):
        verdict = "repaired: the next run computes what was dropped" if entry["repaired"] else "DAMAGED"
        lines.append(f"{entry['name']}: {verdict if entry['problems'] else 'ok'}")
        lines += [f"  {problem}" for problem in entry["problems"]]
        status |= bool(entry["problems"]) and not entry["repaired"]
    return lines or ["no entries"], status


def _prune(arguments: argparse.Namespace) -> tuple[list[str], int]:
    report = _core.prune(arguments.directory, arguments.older_than, arguments.max_size, arguments.dry_run)
    removals, verb = json.loads(report), "would remove" if arguments.dry_run else "removed"
    lines = [f"{verb} {item['path']} ({_show_size(item['bytes'])}, {item['reason']})" for item in removals]
    return [*lines, f"{verb} {_show_size(sum(item['bytes'] for item in removals))} in all"], 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="feedline")
    parser.add_argument("--version", action="version", version=_core.VERSION)
    cache = parser.add_subparsers(required=True, dest="subject").add_parser(
        "cache", help="look after a cache"
    )
    commands = cache.add_subparsers(required=True, dest="command")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("directory", help="the directory that was given to cache()")
        subparser.set_defaults(run=run)
        return subparser

    ls = command("ls", _ls, "list the entries")
    ls.add_argument("--json", action="store_true", help="print JSON")
    verify = command("verify", _verify, "check every byte; exit with 1 if any damage remains")
    verify.add_argument(
        "--repair", action="store_true", help="drop what is damaged, so only that is recomputed"
    )
    prune = command("prune", _prune, "remove abandoned temporary files, and entries by age or size")
    prune.add_argument(
        "--older-than", type=_age, metavar="AGE", help="entries unused for this long, as in 30d"
    )
    prune.add_argument(
        "--max-size", type=_size, metavar="SIZE", help="the least recently used, down to 500GB, say"
    )
    prune.add_argument("--dry-run", action="store_true", help="only say what would be removed")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        lines, status = arguments.run(arguments)
    except (OSError, FeedlineError) as error:
        print(f"feedline: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
        return 2
    print("\n".join(map(_printable, lines)))
    return int(status)
