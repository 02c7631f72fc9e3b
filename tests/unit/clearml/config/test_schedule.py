import pytest

from task_agent.clearml.config.options import ClearmlOptions


@pytest.mark.parametrize(
    ("item", "inside", "outside"),
    [
        ("17-20 SUN,TUE", [(6, 17), (1, 19)], [(1, 20), (0, 18)]),
        ("0-6 mon-fri", [(0, 0), (4, 5)], [(5, 0), (0, 6)]),
        ("22-02 SAT-MON", [(5, 23), (0, 1)], [(1, 23), (6, 2)]),
        ("1-2,20 WED", [(2, 1), (2, 23)], [(2, 19), (3, 0)]),
    ],
)
def test_schedules(item, inside, outside):
    expected = [True] * len(inside) + [False] * len(outside)
    assert [ClearmlOptions(uptime=(item,)).takes_tasks_at(*moment) for moment in inside + outside] == expected
    assert [not ClearmlOptions(downtime=(item,)).takes_tasks_at(*moment) for moment in inside + outside] == expected
