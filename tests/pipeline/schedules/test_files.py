import pytest

from remat import Schedule
from remat.pipeline.schedules.files import MAX_FILE_BYTES
from remat.pipeline.schedules.kinds import KINDS

CLEAN = "0F0,0F1,0B0,0B1\r\n1F0,1B0,1F1,1B1\r\n"
FUSED = "0F0,0F1,0B0,0B1\n1F0,1B0,(1F1;1B1)OVERLAP_F_B\n"
EXPECTED = Schedule.build("1f1b", ranks=2, microbatches=2)


@pytest.fixture
def load(tmp_path):
    def load(content):
        (path := tmp_path / "table.csv").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return Schedule.load(path)

    return load


def test_save_writes_torchs_format(tmp_path):
    EXPECTED.save(tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_bytes() == CLEAN.encode()


@pytest.mark.parametrize("kind", KINDS)
def test_round_trip(kind, tmp_path):
    schedule = Schedule.build(kind, ranks=3, microbatches=11)
    schedule.save(str(tmp_path / "table.csv"))
    assert Schedule.load(str(tmp_path / "table.csv")) == schedule


VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "unmarked utf-16": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "code page": f"Größe für 2\r\n{CLEAN}".encode("cp1252"),
    "old mac": CLEAN.replace("\r\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", "  "),
    "spaced commas": CLEAN.replace(",", " ,\u00a0"),
    "lower case": FUSED.lower(),
    "quotes": '"0F0","0F1","0B0","0B1"\n"1F0","1B0","(1F1;1B1)OVERLAP_F_B"',
    "fused with semicolons": FUSED.replace(",", ";"),
    "fused cell cut in two": FUSED.replace(";", '"\t"'),
    "padding": ",0F0,0F1,,-,0B0,None,0B1,,\n,,1F0,1B0,1F1,1B1,,,\n",
    "empty rows": "\n,,,\n" + CLEAN.replace("\r\n", "\n\n,,,\n"),
    "title": f"1F1B on 2 ranks,,,\n\n{CLEAN}",
    "labels": "rank,0,1,2,3\nRank 0,0F0,0F1,0B0,0B1\n1,1F0,1B0,1F1,1B1",
    "comments": f"# like 0F0\n{CLEAN}# the end",
    "waits": "0F0,0WAIT_SEND_F0,0F1,0B0,0B1,0WAIT_REDUCE_GRAD\n1F0,1B0,1WAIT_SEND_B0,1F1,1B1",
    "communication": "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0REDUCE_GRAD,0RESHARD\n1F0,1B0,1F1,1B1",
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_tables_as_people_save_them_read_the_same(variant, load):
    assert load(VARIANTS[variant]) == EXPECTED


FAULTS = {
    "suffix": (CLEAN.replace("0F1", "0F1junk"), "row 1, column 2, '0F1junk' is not an action"),
    "lone typo": (f"0F1junk\n{CLEAN}", "row 1, column 1, '0F1junk'"),
    "counts as a spreadsheet": ("Title\n\n0F0;0B0\n;(1F0;1B0)OVERLAP_F_B;;x", "row 4, column 4, 'x'"),
    "spaces": ("0F0 0B0 0X1", "row 1, column 3, '0X1'"),
    "negative": ("0F0,-1F0", "row 1, column 2, '-1F0'"),
    "no microbatch": ("0F0,0B", "row 1, column 2, '0B'"),
    "broken fusion": ("0F0,(0F1;0B0", "row 1, column 2"),
    "footer": (f"{CLEAN}Total,8", "row 3, column 1, 'Total'"),
    "wrong label": ("rank 1,0F0,0B0", "row 1, column 1.*label of rank 0"),
    "repeat": ("0F0,0B0,0F0", "row 1, column 3, '0F0' is repeated: rank 0"),
    "huge microbatch": ("0F0,0F99999999999", "row 1, column 2.*too large an index"),
    "endless digits": ("0F0," + "9" * 100_000 + "F0", "row 1, column 2.*too large an index"),
    "huge transfer": ("0F0,0SEND_F99999999999", "too large an index"),
    "empty": ("", "no actions"),
    "only padding": (", \n" * 100_000, "no actions"),
    "prose": ("some words\n" * 100_000, "row 101.*not a schedule"),
    "workbook": (b"PK\x03\x04\x14\x00", "Save it as CSV"),
    "invalid": ("0F0,0B0\n1F1,1B0", "table.csv. Rank 1 runs 1B0, but is missing 1F0"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_say_where_they_are(fault, load):
    content, message = FAULTS[fault]
    with pytest.raises(ValueError, match=message):
        load(content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(64 * MAX_FILE_BYTES)
    with pytest.raises(ValueError, match="at most 16 MiB"):
        Schedule.load(path)
