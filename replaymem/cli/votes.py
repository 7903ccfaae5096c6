"""`replaymem aggregate`, `import-votes`, `export-pairs` and `label`: the commands of a study."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._files import identify
from ..prefs import Study, reports
from ..prefs.aggregation import METHODS
from ..prefs.names import number_names
from ..prefs.study import listing
from ..prefs.tables import vote_table
from ..prefs.tables.spreadsheet import write_table


def register(commands: Any) -> None:
    def command(name: str, summary: str, run: Any, study: bool = True) -> Any:
        parser = commands.add_parser(name, help=summary, description=summary)
        if study:
            parser.add_argument("study", metavar="STUDY", type=Path)
        parser.set_defaults(run=run)
        return parser

    table = "CSV, TSV, JSON or .xlsx, with left, right and choice, or winner and loser"
    aggregate = command("aggregate", "combine votes, and print a CSV row a pair", _aggregate, False)
    aggregate.add_argument("file", metavar="FILE", type=Path, help=f"{table}; or a study")
    aggregate.add_argument("--method", choices=METHODS, default=METHODS[0])
    instead = aggregate.add_mutually_exclusive_group()
    instead.add_argument("--workers", action="store_true", help="print a row a worker instead")
    instead.add_argument(
        "--scores", action="store_true", help="print each clip's Bradley-Terry score"
    )
    aggregate.add_argument("--penalty", type=float, default=1.0, help="on the scores (default: 1)")

    imports = command("import-votes", "add a table's new votes to a study", _import)
    imports.add_argument("file", metavar="FILE", type=Path, help=table)
    for parser in [aggregate, imports]:
        _add_table_options(parser)

    export = command("export-pairs", "write pairs and clips for an outside platform", _export)
    export.add_argument("folder", metavar="FOLDER", type=Path, help="a new folder")
    export.add_argument("--unvoted", action="store_true", help="only pairs with no real vote")

    label = command("label", "serve a page on which people label a study's pairs", _label)
    label.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token")
    label.add_argument("--port", type=int, default=8765, help="default: 8765; 0 takes a free one")
    label.add_argument("--token", help="the secret in the link (default: made when needed)")
    label.add_argument("--votes-per-pair", type=int, help="default: everyone sees every pair")
    label.add_argument("--instructions", help="the question above the clips")
    for parser in [export, label]:
        parser.add_argument("--fps", type=float, default=15, help="frames a second (default: 15)")


def _add_table_options(parser: argparse.ArgumentParser) -> None:
    repeated: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument(
        "--column",
        metavar="COLUMN=NAME",
        help="such as worker=WorkerId, or left=run+clip; repeatable",
        **repeated,
    )
    parser.add_argument(
        "--choice", metavar="VALUE=MEANING", help="such as 0=left; repeatable", **repeated
    )
    parser.add_argument(
        "--case-sensitive",
        action="store_true",
        help="take ids literally: keep Ann and ann apart, and 007 and 7, and accept NA",
    )


def _table_options(options: argparse.Namespace) -> dict[str, Any]:
    if bad := [pair for pair in options.column + options.choice if "=" not in pair]:
        raise ValueError(f"write a map as in --column worker=Name or --choice 0=left, not {bad[0]}")
    columns: dict[str, str] = {}
    for column, name in (pair.split("=", 1) for pair in options.column):
        if columns.setdefault(column, name) != name:
            raise ValueError(
                f"{column} is mapped twice; for an id in two columns, write "
                f"--column {column}={columns[column]}+{name}"
            )
    return {
        "columns": columns,
        "choices": dict(pair.rsplit("=", 1) for pair in options.choice),
        "case_sensitive": options.case_sensitive,
    }


class _Votes(NamedTuple):
    pairs: list[reports.Pair]
    cast: reports.CastVotes
    gold: dict[int, float]
    is_anonymous: bool = False


def _aggregate(options: argparse.Namespace) -> None:
    is_study = identify.identify(options.file) is identify.SQLITE
    votes = _of_study(Study(options.file, create=False)) if is_study else _of_table(options)
    query, worker = votes.cast.select(~votes.cast.anonymous())[:2]
    if votes.is_anonymous:
        advice = "if it has one under another name, map it with --column worker=NAME"
        if options.workers:
            raise ValueError(f"{options.file} has no column 'worker'; {advice}")
        _note(f"there is no column 'worker', so every vote counts alike; {advice}")
    elif again := ((query[1:] == query[:-1]) & (worker[1:] == worker[:-1])).sum():
        _note(f"a worker voted again on a pair {again:,} times; every vote counts")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        header, rows = _report(votes, options)
    for warning in caught[:1]:
        _note(str(warning.message))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # it is a file's text
    write_table(sys.stdout, header, rows)


def _report(votes: _Votes, options: argparse.Namespace) -> tuple[Sequence[str], list[Any]]:
    (pairs, cast, gold, _), method = votes, options.method
    if options.workers:
        workers = reports.worker_report(cast, method, gold)
        scores = reports.check_scores(cast, gold)
        header = reports.WorkerRow._fields + reports.CheckScore._fields * bool(gold)
        return header, [(*row, *scores[row.worker])[: len(header)] for row in workers]
    rows: list[tuple[str, Any]]
    if options.scores:
        header = reports.ScoreRow._fields
        rows = list(reports.score_report(pairs, cast, method != "majority", options.penalty, gold))
    else:
        header, report = reports.PairRow._fields, reports.pair_report(pairs, cast, method, gold)
        rows = [(pair[0], row) for pair, row in zip(pairs, report, strict=True)]
    if any(context for context, _, _ in pairs):
        return ("context", *header), [(context, *row) for context, row in rows]
    return header, [row for _, row in rows]


def _of_table(options: argparse.Namespace) -> _Votes:
    table = vote_table.read_votes(options.file, **_table_options(options))
    if table.skipped:
        _note(table.skipped_note())
    if table.merged:
        _note(
            f"{len(table.merged):,} ids are spelled in several ways, such as "
            f"{' and '.join(map(repr, table.merged[0]))}, and were merged; "
            "--case-sensitive keeps apart those that differ in letter case"
        )
    (names, worker), count = number_names(table.worker), len(table.label)
    never = np.zeros(count, bool)
    listed = reports.CastVotes(np.arange(count), worker, np.array(table.label), never, never, names)
    pairs, cast = reports.by_pair([table.context, table.left, table.right], listed)
    return _Votes(pairs, cast, {}, table.is_anonymous)


def _of_study(study: Study) -> _Votes:
    votes, known = listing.votes(study.path).cast, study.gold()
    numbers, left, right = (column.tolist() for column in study.queries())
    if votes.simulated.any():
        _note(
            f"{votes.simulated.sum():,} of the {len(votes.query):,} votes are simulated; they "
            "count only on pairs that have no real answer"
        )
    listed = votes._replace(query=np.searchsorted(numbers, votes.query))
    pairs, cast = reports.by_pair([[""] * len(left), left, right], listed)
    answers: dict[reports.Pair, float] = {}
    for number, one, other in zip(numbers, left, right, strict=True):
        if number in known:
            answers |= {("", one, other): known[number], ("", other, one): 1 - known[number]}
    return _Votes(pairs, cast, {n: answers[p] for n, p in enumerate(pairs) if p in answers})


def _note(text: str) -> None:
    print(f"replaymem: note: {text}", file=sys.stderr)


def _import(options: argparse.Namespace) -> None:
    count = Study(options.study, create=False).import_votes(options.file, **_table_options(options))
    print(f"added {count:,} new votes to {options.study}")


def _export(options: argparse.Namespace) -> None:
    study = Study(options.study, create=False)
    count = study.export_pairs(options.folder, unvoted=options.unvoted, fps=options.fps)
    print(f"wrote {count:,} pairs to {options.folder / 'pairs.csv'}, with their clips")


def _label(options: argparse.Namespace) -> None:
    from ..prefs.labelling import serve

    names = ["host", "port", "token", "votes_per_pair", "instructions", "fps"]
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    serve(Study(options.study, create=False), **given)
