"""Parsing and printing sizes and lists."""

import pytest

from task_agent.model.units import format_list, parse_size


@pytest.mark.parametrize(("text", "size"), [("7", 7), ("2k", 2048), ("512m", 512 << 20), ("1.5 GiB", 3 << 29)])
def test_sizes_count_in_powers_of_1024(text, size):
    assert parse_size(text) == size


def test_a_long_list_says_how_many_are_left_out():
    assert format_list(["a", "b", "c"], limit=2) == "a, b and 1 more"
    assert format_list(["a", "b"], total=2000) == "a, b and 1,998 more"
