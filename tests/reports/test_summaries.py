"""The report's tables, legends and files, on made-up scores."""

import msgspec
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from habitat_sdb.common.outputs import Provenance, ResultFiles
from habitat_sdb.data.episodes import Episode, PredictedObject
from habitat_sdb.drawing.trace import EpisodeTrace
from habitat_sdb.reports.page import summaries
from habitat_sdb.reports.page.agents import AgentResults, Comparison
from habitat_sdb.reports.page.plotting import Key, add_legend


def compared(*successes):
    """Returns agents with these successes, each given by the number of its episode."""
    agents = []
    for index, own in enumerate(successes):
        traces = {str(n): EpisodeTrace("", Episode(str(n), "h", "", 0.0, (0, n)), [], PredictedObject()) for n in own}
        agents.append(AgentResults(f"run{index}", "red", traces, {str(n): {"sr": float(sr)} for n, sr in own.items()}))
    return Comparison("val", agents, [])


def test_an_interval_stays_possible_and_needs_some_spread():
    always = dict.fromkeys(range(12), 1)
    never = dict.fromkeys(range(12), 0)
    _, interval, constant = summaries.differences(compared(always, never | {0: 1}, never)).rows
    assert interval.cells[2] == "[-100.0, -73.3]"
    assert constant.cells[2] == "-100.0" and not constant.strong


def test_runs_with_no_episode_in_common_are_not_sent_to_the_differences():
    note = summaries.scores(compared({1: 1}, {2: 1})).note
    assert "no episode in common with run1" in note and "differences" not in note
    assert "differences" in summaries.scores(compared({1: 1}, {1: 0, 2: 1})).note


def test_a_long_name_leaves_the_outcome_in_a_legend():
    figure = Figure((4.2, 3))
    add_legend(figure, [Key("long" * 30, Line2D([], []), ": failure, 12.3 m from the goal")])
    assert figure.legends[0].texts[0].get_text().endswith("long: failure, 12.3 m from the goal")


def test_an_earlier_result_is_kept_only_if_it_differs(tmp_path, capsys):
    def write(content, made):
        slot = ResultFiles("result", lambda name: [tmp_path / f"{name}.txt", tmp_path / f"{name}.json"])
        slot.clear_for(made)
        slot.path.write_text(content)
        slot.record(made)
        return [file.read_text() for file in tmp_path.glob("*earlier*.txt")]

    made = Provenance(request={}, source={"step": 1})
    (tmp_path / "result.txt").write_text("same")
    assert not write("same", msgspec.structs.replace(made, version="0"))
    assert not write("same", made) and not capsys.readouterr().err
    assert write("other", msgspec.structs.replace(made, version="9")) == ["same"]
    assert "The earlier result.txt is now" in capsys.readouterr().err
