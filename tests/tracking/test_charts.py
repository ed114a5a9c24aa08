import math
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest

from offbeat.tracking.html.charts import Axis, Curves, draw_curves
from tests.support import child_environment

RISING = [(100, 0.0), (200, math.nan), (300, 1.0), (400, 4.0)]


def points(group):
    numbers = [float(word) for word in group.find("path").get("d").split() if word not in "ML"]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def named_lines(svg):
    groups = ElementTree.fromstring(svg).iterfind(".//g[title]")
    return {group.findtext("title"): points(group) for group in groups}


def test_each_chart_shows_its_own_finite_points_and_ticks():
    charts = [Curves.of("a", {"up": RISING}), Curves.of("b", {"flat": [(2000, 5), (4000, 5)]})]
    first, second = draw_curves(charts)
    (x3, y3), (x2, y2), (x1, y1) = named_lines(first)["up"]
    assert ((x2 - x1) / (x3 - x1), (y2 - y1) / (y3 - y1)) == pytest.approx((2 / 3, 1 / 4))
    assert list(named_lines(second)) == ["flat"]
    assert {"4,000", "5"} <= {text.text for text in ElementTree.fromstring(second).iter("text")}


def test_names_stay_text():
    name = r'$\frac{1}{$ "><script>{0}</script> id="x"'
    [svg] = draw_curves([Curves.of(name, {"unscored": [], name: RISING})])
    assert ElementTree.fromstring(svg).get("aria-label") == name
    assert list(named_lines(svg)) == [name]


def test_the_users_matplotlib_settings_neither_count_nor_change():
    charts = [Curves.of("a", {"up": RISING}, baseline=2)]
    usual = list(draw_curves(charts))
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"}):
        assert list(draw_curves(charts)) == usual
        assert matplotlib.rcParams["text.usetex"]
        assert matplotlib.rcParams["svg.fonttype"] == "path"


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_the_axis_of_a_flat_share_shows_no_impossible_value(share):
    axis = Curves.of("a", {"flat": [(1, share), (2, share)]}, is_share=True).y
    assert 0 <= axis.low < axis.high <= 1


def test_an_axis_and_curves_give_positions():
    axis = Axis.over([0, 10], 100, 200, margin=0)
    assert (axis(5), axis.ticks[:2]) == (150, [(100, "0"), (120, "2")])
    assert Curves.of("a", {"up": [(10, 1.0)]}).lines == {"up": [(424, 95)]}


def test_matplotlib_is_imported_only_to_draw():
    script = "import sys, offbeat.tracking.html.report; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
