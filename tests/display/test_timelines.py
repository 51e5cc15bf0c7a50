from xml.etree import ElementTree

from remat.display.timelines import Bar, Timeline, to_html, to_text


def test_a_long_timeline_wraps_into_blocks():
    bars = [Bar(0, 0, 3, "F0", 0), Bar(1, 3, 4, "B0", 0)]
    assert to_text(Timeline("Step", ["a", "b"], [], bars), width=8).splitlines() == [
        "Step",
        "a  F0 --",
        "b  .. ..",
        "",
        "a  -- ..",
        "b  .. B0",
    ]


def test_html_has_a_shape_per_bar_and_keeps_text_as_text():
    page = ElementTree.fromstring(to_html(Timeline("<t>", ["<l>"], ["<g>"], [Bar(0, 0, 1, "<b>", 0)])))
    assert list(page.itertext()) == ["<t>", "<l>", "<b>", "<g>"]
    assert len(list(page.iter("rect"))) == 1
