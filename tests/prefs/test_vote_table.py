import csv
import datetime
import io
import itertools
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaymem.cli import main
from replaymem.prefs.tables.spreadsheet import guarded, unguarded

from ..support.studies import make_study

HEADER = ["left", "right", "choice", "worker"]
ROWS = [
    ["c9", "c10", "left", "Zoë"],
    ["c9", "c10", "left", "w2"],
    ["c9", "c10", "right", "w3"],
    ["c1", "café", "tie", "Zoë"],
    ["c1", "café", "skip", "w2"],
    ["c1", "c9", "skip", "w3"],
]
OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
MIRRORED = {"left": "right", "right": "left"}
ARENA_HEADER = ["model_a", "model_b", "winner", "judge"]
ARENA_WORDS = {"left": "model_a", "right": "model_b", "tie": "tie (bothbad)", "skip": "skip"}
ARENA = [[a, b, ARENA_WORDS[c], w] for a, b, c, w in ROWS]


def text(rows=ROWS, header=HEADER, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in [header, *rows])


@pytest.fixture
def run(tmp_path, capsys):
    def aggregate(contents, *options):
        path = tmp_path / "votes.txt"
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
        status = main(["aggregate", str(path), *options])
        return status, *capsys.readouterr()

    return aggregate


def test_a_clean_table(run):
    assert run(text(), "--method", "majority") == (
        0,
        "left,right,choice,p_left,p_tie,p_right,votes,skips\n"
        "c1,c9,skip,,,,0,1\n"
        "c1,café,tie,0.0,1.0,0.0,1,1\n"
        "c9,c10,left,0.6667,0.0,0.3333,3,0\n",
        "",
    )
    assert run(text(), "--method", "majority", "--workers")[1] == (
        "worker,votes,skips,agreement,reliability\nw2,1,1,0.5,1.0\nw3,1,1,0.0,0.0\nZoë,2,0,0.5,1.0\n"
    )


VARIANTS = {
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t", end="\r\n"),
    "old mac": text(end="\r"),
    **{name: text().encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"]},
    "case": text([[a, b, c.upper(), w] for a, b, c, w in ROWS], [h.title() for h in HEADER]),
    "one id in capitals": text().replace("c9,c10,right", "C9,c10,right"),
    "decomposed": text().replace("é", "e\u0301", 1),
    "spaces": text(delimiter=" ,\xa0 "),
    "quotes": text([[f'"{cell}"' for cell in row] for row in ROWS], delimiter=", "),
    "blank rows": "\n,,,\n" + text(end="\n\n , ,,\n"),
    "title": 'sep=;\nVotes, "first round;;;\n\n' + text(delimiter=";"),
    "a title of choices": "Choice: left, right, tie, skip\n" + text(),
    "quotes in 1252": text([[*r, "„groß“"] for r in ROWS], [*HEADER, "note"]).encode("cp1252"),
    "swapped": text([[b, a, MIRRORED.get(c, c), w] for a, b, c, w in reversed(ROWS)]),
    "winners": text([[a, b, {"left": a, "right": b}.get(c, c), w] for a, b, c, w in ROWS]),
    "a column of winners": text(header=["left", "right", "winner", "worker"]),
    "arena": text(ARENA, ARENA_HEADER),
    "arena as json": json.dumps(
        [dict(zip(ARENA_HEADER, row, strict=True), conversation_a=[{}]) for row in ARENA]
    ),
    "other columns": text(
        [['"so\na, b, c, d, e, f"', *row[::-1], ""] for row in ROWS], ["note", *HEADER[::-1]]
    ),
    "joined": text(ROWS[:2]) + "\ufeff" + text(ROWS[2:]),
    "some swapped": text([["c10", "c9", "right", "Zoë"], *ROWS[1:]]),
    "invisible marks": text().replace("w2", "w\xad2\u2060", 1),
    "a title in brackets": "[[study 1]]\n" + text(),
    "json array below a title": "// batch 1\n" + json.dumps(OBJECTS, indent=1),
    "json array": json.dumps(OBJECTS),
    "indented json array": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "json lines": "Votes, batch 1\n" + "\n\n".join(map(json.dumps, OBJECTS)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_table(run, name):
    assert run(VARIANTS[name])[:2] == run(text())[:2]


def test_other_names_and_choices_need_a_map(run):
    codes = {"left": "0", "right": "1", "tie": "same", "skip": ""}
    table = text([[a, b, codes[c], w] for a, b, c, w in ROWS], [*HEADER[:3], "Worker ID"])
    assert "--column worker=NAME" in run(table)[2]
    options = ["--column", "worker=worker id"]
    assert "line 2: the choice '0' is not" in run(table, *options)[2]
    options += [f"--choice={code}={choice}" for choice, code in codes.items()]
    assert run(table, *options) == run(text())


def test_ids_that_differ_in_case_are_merged_aloud_or_kept(run):
    table = text([["a", "b", "left", "w"], ["A", "b", "left", "v"]])
    assert "'A' and 'a'" in run(table)[2]
    assert run(table, "--case-sensitive")[1].count("\n") == 3


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "no header"),
        (text([["a", "b", "", "w"]]), "pass --choice =skip"),
        (
            json.dumps(OBJECTS, indent=1)[:-2],
            "cut short or damaged: Expecting ',' delimiter: line 37",
        ),
        (json.dumps([OBJECTS[0], 3], indent=1), "object 2: JSON needs one whole object"),
        (json.dumps({"votes": OBJECTS}), "it is one JSON object"),
        (json.dumps(HEADER), "object 1: JSON needs one whole object"),
        (json.dumps(ROWS), "object 1: JSON needs one whole object"),
        (json.dumps({"votes": OBJECTS}, indent=1), "it is one JSON object"),
        *(
            (text([ROWS[0], row]), f"line 3: {column} is {cell!r}, which")
            for cell in ["#N/A", "NaN", "nan", "#REF!", "#DIV/0!", "NULL", "<NA>", "1.23457E+11"]
            for column, row in [
                ("right", ["a", cell, "tie", "w"]),
                ("worker", [*"ab", "tie", cell]),
            ]
        ),
        *(
            (text([[one, "b", "tie", "w"], ["c", other, "tie", "w"]]), f"number '{one}' on line 2")
            for one, other in [
                ("007", "7"),
                ("1.10", "1.1"),
                ("1000", "1.000"),
                ("1", "1.000"),
                ("8", "\uff18"),
            ]
        ),
        (text([["0", "1", "1", "w"]]), "line 2: the choice '1' could be a clip's id or a code"),
        (text([["right", "left", "left", "w"]]), "line 2: the choice 'left' could be"),
        ("A title\n\n" + text([*ROWS, ["a", "b", "c", "w"]]), "line 10: the choice 'c' is not"),
        (text([["a", "b", "left"]]), "line 2: worker is empty"),
        (text([["a", "a", "left", "w"]]), "line 2: every row has the same clip on both sides"),
        (text([["model_b", "model_c", "model_a", "w"]]), "the choice 'model_a' is not"),
        ("left,right,winner,count\na,b,left,3\n", "also a column 'count'"),
        (text([["1E+01", "b", "left", "w"]]), "may be a long number that a spreadsheet rounded"),
        (text([["a", "b", "left", "Doe", "J"]]), "line 2: it has 5 cells"),
        (text([["a", "b", "left", '"w'], *ROWS]), "line 2: a quote is left open"),
        (text([["a" * 2000, "b", "left", "w"]]), "limit of 1,000 characters"),
        (text(header=[*HEADER, "Choice"]), "line 1: there are two columns named 'choice'"),
        ("a,b,left,w\n" + text(), "line 1: a vote stands above the header"),
        (text().encode() + b"a,b,left,\xe9\n", "line 2: worker is 'ZoÃ«', so its encoding is unk"),
        (text().encode("utf-8-sig") + b"a,b,left,\xe9\n", "its encoding is unknown or mixed"),
        (text().encode() + b"a,b,left,\x81\n", "line 8: its encoding is unknown or mixed"),
        (text([[*"ab", "tie", "Ива"]]).encode() + b"a,b,tie,\xe9\n", "its encoding is unknown or"),
        (text().encode().decode("cp1252"), "line 2: worker is 'ZoÃ«'"),
        (text([[*ROWS[1], "schÃ¶n?"]], [*HEADER, "context"]), "line 2: context is 'schÃ¶n?'"),
        ("a,b,a,w\n" + text(), "line 1: a vote stands above the header"),
        (text([["a", "b", "a", "w", '"hm'], *ROWS], [*HEADER, "note"]), "line 2: a quote is left"),
        (text([["1", "2", "1", "w"], ["1", "2", "2", "v"]]), "could be a clip's id or a code"),
        (text(header=["A", "B", "answer", "WorkerId"]), "line 1: there is no column 'left'"),
        ('left": "a"}\n{"left": "a"}', "line 1: JSON Lines needs one whole object"),
        ('{left: a}\n{"left": "a"}', "line 1: JSON Lines needs one whole object"),
        (b"PK\x03\x04", "save it as CSV"),
        ('{"left": 1, "right": 2, "choice": 2, "worker": null}', "line 1: worker is empty"),
        ('{"left": [], "right": 2, "choice": 2, "worker": 1}', "line 1: left must be text"),
        ('{"left": ' + "[" * 100_000, "line 1: JSON Lines needs one whole object"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_table_is_refused_with_its_line(run, contents, message):
    status, printed, error = run(contents)
    assert (status, printed) == (1, "")
    assert message in error


@pytest.mark.parametrize(
    ("clean", "other"),
    [("7", "7.0"), ("Ann Lee", "Ann\xa0Lee"), ("Ann Lee", "Ann  Lee"), ("O'Neil", "O\u2019Neil")],
)
def test_what_a_spreadsheet_respells_is_the_same_id(run, clean, other):
    def table(third):
        return text([[name, "x", name, name] for name in [clean, clean, third]])

    for options in [[], ["--workers"], ["--case-sensitive"]]:
        assert run(table(other), *options)[:2] == (0, run(table(clean), *options)[1])


def test_ids_that_only_resemble_debris_are_kept(run):
    rows = [["#12", "007", "left", "Nan"], ["7", "None", "left", "NA"]]
    assert run(text(rows), "--case-sensitive")[1].count("\n") == 3


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize("name", ["Ñandú €5", "JOSÉ”", "groß“", "É"])
def test_a_lone_accent_far_down_is_read_rightly(run, encoding, name):
    table = text([ROWS[1]] * 13_000 + [["a", "b", "left", f"Zoë {name}"]])
    assert f"\nZoë {name}," in run(table.encode(encoding), "--workers", "--method=majority")[1]


def test_a_lone_tie_is_a_tie(run):
    rows = [[f"c{n}", "x", "left", worker] for n in range(9) for worker in "uvw"]
    assert "a,b,tie," in run(text([*rows, ["a", "b", "tie", "w"]]))[1]


def test_no_printed_text_is_a_formula(run):
    table = text([["=1+1", "@x", "left", "-2;+3"]])
    assert list(csv.reader(io.StringIO(run(table)[1])))[1][:2] == ["'=1+1", "'@x"]
    assert run(table, "--workers")[1].splitlines()[1].startswith("'-2;'+3,")


@given(st.text("='+ ;\ta\"", max_size=8))
def test_a_guard_comes_off_again(cell):
    assert unguarded(guarded(cell)) == cell
    assert not guarded(cell).lstrip().startswith(("=", "+"))


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def test_a_workbook_reads_as_its_table_does(run):
    titled = [["Votes, round 2"], [], *([*row, "a\nnote"] for row in [HEADER, *ROWS])]
    assert run(workbook([["Notes"]], titled)) == run(text())
    assert run(workbook([HEADER, [7, 8.0, 8, 1]])) == run(text([["7", "8", "right", "1"]]))
    assert "both hold votes" in run(workbook(titled, titled))[2]
    assert (
        "line 10: left is a date"
        in run(workbook([*titled, [datetime.date(2026, 3, 1), *ROWS[0][1:]]]))[2]
    )
    assert "rounded" in run(workbook([HEADER, [2**60, *ROWS[0][1:]]]))[2]
    assert "line 3: worker is empty" in run(workbook([HEADER, ROWS[0], [*ROWS[0][:3], "=A1"]]))[2]
    assert "cannot be read" in run(workbook(titled)[:-30])[2]


def test_winners_and_losers_are_not_taken_for_a_habit_of_choosing_left(run):
    rows = [[f"good{n}", f"bad{n}", worker] for n in range(60) for worker in "abc"]
    rows += [[*[f"good{n}", f"bad{n}"][:: 1 if n % 2 else -1], "careless"] for n in range(60)]
    table = text(rows, ["Winner", "Loser", "worker"])
    assert [line.split(",")[2] for line in run(table)[1].split()[1:]] == ["right"] * 60
    trust = [float(line.split(",")[-1]) for line in run(table, "--workers")[1].split()[1:]]
    assert min(trust[:3]) > 0.95 > 0.6 > trust[3]
    objects = [dict(zip(["chosen", "rejected", "worker"], row, strict=True)) for row in rows[::-1]]
    assert run(json.dumps(objects), "--column=winner=chosen", "--column=loser=rejected") == run(
        table
    )


def test_with_no_workers_every_vote_counts_alike(run):
    status, out, notes = run(text([row[:3] for row in ROWS], HEADER[:3]))
    assert (status, out) == run(text(), "--method=majority")[:2]
    assert "every vote counts alike" in notes
    assert run(text(header=[*HEADER[:3], "Annotator"]), "--column=worker=")[1] == out
    assert "no column 'worker'" in run(text(), "--column=worker=", "--workers")[2]
    assert (
        "object 1: there is no column 'worker'"
        in run(json.dumps([dict(list(OBJECTS[0].items())[:3]), OBJECTS[1]]))[2]
    )


def test_two_questions_about_one_pair_stay_apart(run, tmp_path):
    rows = [["c1", "c2", "left", "w", "faster?"], ["c2", "c1", "left", "w", "safer?"]]
    table = text([*rows, ["c1", "c2", "left", "v", "faster?  "]], [*HEADER, "context"])
    lines = [line.split(",")[:4] for line in run(table)[1].split()]
    assert lines[1:] == [["faster?", "c1", "c2", "left"], ["safer?", "c1", "c2", "right"]]
    scored = [line.split(",")[:2] for line in run(table, "--scores")[1].split()[1:]]
    assert scored == [["faster?", "c1"], ["faster?", "c2"], ["safer?", "c2"], ["safer?", "c1"]]
    study = make_study(tmp_path / "study")
    assert (
        "line 4: the context 'safer.' may be 'safer?'"
        in run(table.replace("faster?  ", "safer."))[2]
    )
    run(table)
    with pytest.raises(ValueError, match="line 3: this pair has the contexts"):
        study.import_votes(tmp_path / "votes.txt")
    assert study.import_votes(tmp_path / "votes.txt", columns={"context": ""}) == 3
    run(text(rows[:1], [*HEADER, "context"]))
    study.import_votes(tmp_path / "votes.txt")
    run(text(rows[1:], [*HEADER, "context"]))
    with pytest.raises(ValueError, match="line 2: this pair has the contexts"):
        study.import_votes(tmp_path / "votes.txt")
    for missing in ["", "#N/A"]:
        assert "line 3: context is" in run(table.replace("safer?", missing))[2]


def test_scores_from_the_command_line(run):
    table = text([["a", "b"]] * 3 + [["b", "a"]], ["winner", "loser"])
    wanted = "clip,score,error,votes\na,0.5493,0.5774,4\nb,-0.5493,0.5774,4\n"
    assert run(table, "--scores", "--penalty=0")[1] == wanted
    assert "no chain of votes" in run(table + "c,d\n", "--scores")[2]


def test_a_row_of_winner_and_loser_that_may_be_no_plain_win_is_refused(run):
    for header in ["choice", "count", "tie", "left"]:
        assert f"also a column {header!r}" in run(f"winner,loser,{header}\na,b,1\n")[2]
    for row in ["tie,none", "Total,2"]:
        assert "line 3: " in run(f"winner,loser\na,b\n{row}\n")[2]
    noted = 'A study, March 2020\nwinner,loser,note\na,b,"nice\nsmooth, fast"\n'
    assert run(noted) == run("winner,loser\na,b\n")


def test_winners_and_losers_do_not_depend_on_the_workers_names(run):
    for ann, bo in itertools.permutations("uvwxy", 2):
        rows = [["a", "b", ann], ["b", "a", bo], ["c", "d", ann], ["d", "c", bo]]
        labels = run(text(rows, ["winner", "loser", "worker"]))[1].split()[1:]
        assert [line.split(",")[2] for line in labels] == ["undecided"] * 2


def test_sides_that_fall_alike_by_chance_cost_a_worker_no_trust(run):
    rows = [["a", "b", "left", "u"], ["c", "d", "left", "u"]]
    rows += [["b", "a", "left", "v"], ["c", "d", "right", "v"]]
    assert run(text(rows))[1].count("undecided") == 2


def test_arenas_words_can_be_given_other_meanings(run):
    table = text([row[:3] for row in ARENA], ARENA_HEADER[:3])
    assert "c1,café,skip," in run(table, "--choice=tie (bothbad)=skip")[1]
    assert run(table, "--column=left=model_b", "--column=right=model_a") == run(table)


def test_a_row_with_one_clip_on_both_sides_is_skipped_and_counted(run, tmp_path, caplog):
    same = [["c1", "c1", "left", "w"], ["c2", "c2", "tie", "w"]]
    status, printed, notes = run(text([*ROWS, *same]))
    assert (status, printed) == run(text())[:2]
    assert "skipped 2 rows with one clip on both sides, the first on line 8" in notes
    run(text([same[0], ["c1", "c2", "left", "w"]]))
    assert make_study(tmp_path / "study").import_votes(tmp_path / "votes.txt") == 1
    assert "skipped 1 row with" in caplog.text


def test_an_id_may_lie_in_two_columns(run):
    header, flags = (
        ["prompt", *HEADER],
        ["--column=left=prompt+left", "--column=right=prompt+right"],
    )
    rows = [["1", "a", "b", "a", "u"], ["1.0", "b", "A", "right", "v"], ["2", "a", "b", "b", "u"]]
    joined = [
        ["1/a", "1/b", "left", "u"],
        ["1/b", "1/A", "right", "v"],
        ["2/a", "2/b", "right", "u"],
    ]
    assert run(text(rows, header), *flags) == run(text(joined))
    objects = [dict(zip(header, row, strict=True)) for row in rows]
    assert run(json.dumps(objects), *flags) == run(text(joined))
    assert run(text(header=["a+b", *HEADER[1:]]), "--column=left=a+b") == run(text())
    for bad, cause in [
        ([["", "a", "b", "tie", "u"]], "line 2: a part of left is empty"),
        ([["1", "a", "b", "1", "u"]], "line 2: the choice '1' is not"),
        ([["x/y", "a", "b", "tie", "u"], ["x", "y/a", "b", "tie", "u"]], "both be 'x/y/a'"),
    ]:
        assert cause in run(text(bad, header), *flags)[2]
    assert "no column 'prompt'" in run(text(), *flags)[2]
    assert "left=prompt+left" in run(text(), "--column=left=prompt", "--column=left=left")[2]


@pytest.mark.parametrize("form", ["{:.0E}", "{:.2E}", "{:.18e}", "{:.1f}"])
def test_numbers_in_scientific_form_are_the_same_ids_and_choices(run, form):
    rows = [[1, 2, 1, 7], [1, 2, 0.5, 8], [2, 3, -1, 7]]
    flags = ["--choice=1=left", "--choice=0.5=tie", "--choice=-1=right"]
    plain, written = (text([list(map(show, row)) for row in rows]) for show in [str, form.format])
    for more in [[], ["--workers"]]:
        expected = run(plain, *flags, *more)[1]
        assert run(plain + written, *flags, *more)[:2] == (0, run(plain * 2, *flags, *more)[1])
        assert form == "{:.1f}" or run(written, *flags, *more)[1] == expected
