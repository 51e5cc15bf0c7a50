from xml.etree import ElementTree

from matplotlib.figure import Figure

from remat import Schedule


def test_labels_name_the_stage_where_ranks_have_several():
    assert str(Schedule.parse("0F0 2F0 2I0 2W0 0B0 \n 1F0 1B0")).splitlines() == [
        "custom: makespan 8, bubble 43.8%, peak live 2",
        "rank 0  0F0 ... 2F0 2I0 2W0 ... 0B0 ---",
        "rank 1  ... 1F0 ... ... 1B0 --- ... ...",
    ]


def test_a_large_schedule_prints_only_its_start():
    text = str(Schedule.build("1f1b", ranks=32, microbatches=256))
    assert "shown up to time 187" in text
    assert len(text) < 50_000


def test_a_notebook_gets_every_action_and_the_name_as_text():
    schedule = Schedule(Schedule.build("zb-v", ranks=2, microbatches=3).rows, name="<b>mine")
    page = ElementTree.fromstring(schedule._repr_html_())
    assert {text.text for text in page.iter("text")} == {"rank 0", "rank 1", *map(str, schedule.order())}
    assert next(page.itertext()).startswith("<b>mine")


def test_plot_follows_the_costs():
    schedule = Schedule.build("1f1b", ranks=2, microbatches=3)
    ax = schedule.plot(Figure().add_subplot(), forward=2)
    assert ax.get_xlim() == (0, 16)
    assert len(ax.collections[0].get_paths()) == 12
