from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.inspect import type_info

from task_agent.config.hocon import parse_hocon
from task_agent.config.loading import load_settings
from task_agent.config.queues import make_queue, queue_keys
from task_agent.config.validation import key_paths
from task_agent.model.errors import InvalidConfig
from task_agent.model.units import parse_duration, parse_size
from task_agent.plugins import load_plugin, plugin_names

QUEUE = 'gpu_groups = ["0", "1,2"]\ntimeout = 2h\nhooks.before = """\necho a\necho b"""\n'
QUEUE += "environment { N = 004, ON = false }\n"


@pytest.fixture
def load(tmp_path):
    (tmp_path / "queues.d").mkdir()

    def load(files):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        return load_settings(tmp_path)

    return load


def test_with_no_files_there_is_one_local_queue_on_every_gpu(tmp_path):
    [queue] = load_settings(tmp_path / "missing").queues.values()
    assert (queue.name, queue.source, queue.backend, queue.gpu_groups) == ("default", "local", "venv", "auto")


def test_a_queue_file_goes_over_the_defaults(load):
    defaults = (
        'defaults { stop_grace = 5s, gpus_per_task = 2, environment { N = 1, M = 2 } }\ncache.max_size = "1.5 GB"'
    )
    settings = load({"agent.conf": defaults, "queues.d/train.conf": QUEUE, "queues.d/b.conf": 'name = "other one"'})
    train = settings.queues["train"]
    assert (train.gpu_groups, train.gpus_per_task, train.timeout_s, train.stop_grace_s) == (("0", "1,2"), 0, 7200, 5)
    assert train.environment == {"N": "004", "M": "2", "ON": "false"}
    assert settings.queues["other one"].gpus_per_task == 2
    assert settings.agent.cache.max_size == 3 << 29


def test_a_bom_crlf_and_leftovers_change_nothing(load):
    clean = load({"queues.d/train.conf": QUEUE})
    leftovers = ("train.conf~", ".train.conf.swp", ".#train.conf", "#train.conf#", "train.conf.dpkg-old", "README")
    files = {f"queues.d/{name}": "{ not hocon" for name in leftovers}
    assert (
        load({"queues.d/train.conf": "\ufeff" + QUEUE.replace("\n", "\r\n").replace(" = ", "\xa0= "), **files}) == clean
    )


def test_single_and_curly_quotes_are_read_as_quotes(load):
    text = """gpu_groups = ['0', “1,2”]  # it's = 'so'
    environment { A = 'x "y" #z', B: '', C = "'kept'", D = it's }
    """
    queue = load({"queues.d/q.conf": text}).queues["q"]
    assert queue.gpu_groups == ("0", "1,2")
    assert queue.environment == {"A": 'x "y" #z', "B": "", "C": "'kept'", "D": "it's"}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('# use """ for several lines\nx = """\nPW=\'a$b c\'\n"""', "\nPW='a$b c'\n"),
        ("x = grep -c y: 'a b'", "grep -c y: 'a b'"),
        ("x\t=\t'a'\t", "a"),
        ("x = [\n\t'a'\n\t'b'\n]", ["a", "b"]),
        ("y = b\nx = '/a:'${y}", "/a:b"),
        ('"x": \u2018a\u2019', "a"),
        ("x = 'http://host/#a'  // so", "http://host/#a"),
    ],
)
def test_only_quotes_around_a_whole_value_are_taken_off(text, value):
    assert parse_hocon(text, "text")["x"] == value


@pytest.mark.parametrize(
    ("file", "text", "said"),
    [
        ("queues.d/q.conf", "slot = 2", "slot: unknown key\nhint: did you mean slots?"),
        ("queues.d/q.conf", "before = x", "did you mean hooks.before?"),
        ("queues.d/q.conf", 'gpus.devices = ["0"]', "gpus in agent.conf"),
        ("agent.conf", "stop_grace = 5s", "did you mean defaults.stop_grace"),
        ("agent.conf", "defaults.slotz = 1", "defaults.slotz: unknown key"),
        ("queues.d/q.conf", "environment.PY = 3.10", 'environment.PY = "3.10"'),
        ("queues.d/q.conf", "max_log_size = 512m", 'max_log_size = "512m"'),
        ("queues.d/q.conf", "keep_outputs = 30", "needs a unit"),
        ("queues.d/q.conf", "keep_outputs = 6M", "needs a unit"),
        ("queues.d/q.conf", "max_log_size = 0", "would leave no log"),
        ("queues.d/q.conf", 'environment.PATH = "/x:$PATH"', '"/more:"${PATH}'),
        ("queues.d/q.conf", "slots = 0", "slots: Expected `int` >= 1"),
        ("queues.d/q.conf", "slots = two", "slots: expected a whole number"),
        ("queues.d/q.conf", "timeout = soon", "timeout: 'soon' is not a duration"),
        ("queues.d/q.conf", "on_interrupt = retry", "expected fail or requeue"),
        ("queues.d/q.conf", 'gpu_groups = "0"', "expected auto or a list"),
        ("queues.d/q.conf", 'gpu_groups = ["all"]', "names no GPUs"),
        ("queues.d/q.conf", "gpu_groups = auto\ngpus_per_task = 2", "keep one way"),
        ("queues.d/q.conf", "backend = Docker", "did you mean docker?"),
        ("queues.d/q.conf", "docker.imgae = x", "did you mean docker.image?"),
        ("queues.d/q.conf", "slots = 1\nhooks {", "line 2"),
        ("queues.d/q.conf", "name = ${NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
    ],
)
def test_an_error_names_file_key_and_fix(load, file, text, said):
    with pytest.raises(InvalidConfig) as error:
        load({file: text})
    assert file in error.value.message
    assert said in str(error.value)


ALL_KEYS = [
    *queue_keys(),
    *(
        key
        for kind in ("source", "backend")
        for name in plugin_names(kind)
        for key in key_paths(type_info(load_plugin(kind, name).Options), f"{name}.")
    ),
]
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.timedeltas(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(ALL_KEYS), values)
def test_any_value_under_any_key_is_taken_or_refused_by_name(key, value):
    for part in reversed(key.split(".")):
        value = {part: value}
    try:
        make_queue({"name": "q", **value}, "q.conf")
    except InvalidConfig as error:
        assert error.message.startswith("q.conf: ")


@given(st.text("0123456789. smhdkgib²٣-", max_size=30))
def test_a_quantity_is_a_number_or_a_clear_error(text):
    for parse in (parse_duration, parse_size):
        with suppress(ValueError):
            assert parse(text) >= 0
