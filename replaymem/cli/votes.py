"""`replaymem aggregate`, `import-votes`, `export-pairs` and `label`: the commands of a study."""

from __future__ import annotations

import argparse
import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..formats import study_file, vote_table
from ..formats.spreadsheet import write_table
from ..prefs import Study, reports
from ..prefs.aggregation import METHODS
from ..prefs.names import number_names
from ..prefs.study import listing


def register(commands: Any) -> None:
    def command(name: str, summary: str, run: Any, study: bool = True) -> Any:
        parser = commands.add_parser(name, help=summary, description=summary)
        if study:
            parser.add_argument("study", metavar="STUDY", type=Path)
        parser.set_defaults(run=run)
        return parser

    table = "CSV, TSV or JSON, with the columns left, right, choice and worker"
    aggregate = command("aggregate", "combine votes, and print a CSV row a pair", _aggregate, False)
    aggregate.add_argument("file", metavar="FILE", type=Path, help=f"{table}; or a study")
    aggregate.add_argument("--method", choices=METHODS, default=METHODS[0])
    aggregate.add_argument("--workers", action="store_true", help="print a row a worker instead")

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
        "--column", metavar="COLUMN=NAME", help="such as worker=WorkerId; repeatable", **repeated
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
    return {
        "columns": dict(pair.split("=", 1) for pair in options.column),
        "choices": dict(pair.rsplit("=", 1) for pair in options.choice),
        "case_sensitive": options.case_sensitive,
    }


def _aggregate(options: argparse.Namespace) -> None:
    if study_file.is_sqlite(options.file):
        pairs, votes = _of_study(Study(options.file, create=False))
    else:
        table = vote_table.read_votes(options.file, **_table_options(options))
        if table.merged:
            _note(
                f"{len(table.merged):,} ids are spelled in several ways, such as "
                f"{' and '.join(map(repr, table.merged[0]))}, and were merged; "
                "--case-sensitive keeps apart those that differ in letter case"
            )
        (names, worker), count = number_names(table.worker), len(table.label)
        listed = reports.CastVotes(
            np.arange(count), worker, np.array(table.label), np.zeros(count, bool), names
        )
        pairs, votes = reports.by_pair(table.left, table.right, listed)
    again = (votes.query[1:] == votes.query[:-1]) & (votes.worker[1:] == votes.worker[:-1])
    if again.any():
        _note(f"a worker voted again on a pair {again.sum():,} times; every vote counts")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # it is a file's text
    if options.workers:
        rows = reports.worker_report(votes, options.method)
        write_table(sys.stdout, reports.WorkerRow._fields, rows)
    else:
        report = reports.pair_report(pairs, votes, options.method)
        write_table(sys.stdout, reports.PairRow._fields, report)


def _of_study(study: Study) -> tuple[list[tuple[str, str]], reports.CastVotes]:
    votes, _, simulated = listing.votes(study.path)
    queries = study.queries()
    if simulated.any():
        _note(f"{simulated.sum():,} of the {len(simulated):,} votes are simulated")
    listed = votes._replace(query=np.searchsorted(queries.query, votes.query))
    return reports.by_pair(queries.left.tolist(), queries.right.tolist(), listed)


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
