from dataclasses import dataclass
from xml.etree import ElementTree

import pytest
from rich.cells import cell_len

from remat.display.tables import Column, Displayed, Table, to_html, to_text

AWKWARD = '<script>alert("x")</script> [bold]a[/bold] & $b$'


def test_columns_align_by_display_width():
    table = Table(
        "Kept", ["Name", Column("Size", "right")], [["注意", "1 B"], ["x", "20 KiB"]], ["Estimated."]
    )
    assert to_text(table, Table("More", [], [])).splitlines() == [
        "Kept",
        "Name    Size",
        "----  ------",
        "注意     1 B",
        "x     20 KiB",
        "Estimated.",
        "",
        "More",
    ]


@pytest.mark.parametrize("label", ["a", "block.py:12", "注意 " * 50, "x" * 200])
@pytest.mark.parametrize("count", [2, 12])
def test_a_table_fits_80_columns_and_keeps_everything(label, count):
    figures = [f"{100 + number} MiB" for number in range(count)]
    columns = ["Name", "Code", *(Column(f"Size {number}", "right") for number in range(count))]
    table = Table("A title " * 20, columns, [[label, "y = f(x) " * 12, *figures]], ["It holds 77 GiB. " * 9])
    text = to_text(table)
    assert max(map(cell_len, text.splitlines())) <= 80
    assert all(figure in text for figure in figures)
    assert (text.count("77 GiB"), text.count("f(x)"), text.count("title")) == (9, 12, 20)
    assert "".join(label.split()) in "".join(text.split())


def test_blank_headings_leave_only_the_rows():
    assert to_text(Table("", ["", ""], [["peak", "3 MiB"]])) == "peak  3 MiB"


def test_markup_stays_text():
    table = Table(AWKWARD, [AWKWARD], [[AWKWARD]], [AWKWARD])
    assert to_text(table).count(AWKWARD) == 4
    assert list(ElementTree.fromstring(to_html(table)).itertext()) == [AWKWARD] * 4


@pytest.mark.parametrize("render", [to_text, to_html])
def test_control_characters_are_spelt_out(render):
    assert r"a\x1b[2J\r\n\u202eb" in render(Table("", ["c"], [["a\x1b[2J\r\n\u202eb"]]))


def test_a_ragged_row_is_refused():
    with pytest.raises(ValueError, match="2 columns"):
        Table("", ["a", "b"], [["only"]])


def test_displayed_classes_print_their_tables():
    @dataclass(frozen=True, repr=False)
    class Result(Displayed):
        size: str

        def tables(self):
            return [Table("Result", ["Size"], [[self.size]])]

    result = Result("1 KiB")
    assert str(result) == repr(result) == "Result\nSize\n-----\n1 KiB"
    assert result._repr_html_() == to_html(*result.tables())
