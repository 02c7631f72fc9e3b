import os
import shlex
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from task_agent.model.errors import InvalidSpec
from task_agent.model.task import ContainerRequest
from task_agent_backends.containers.options import EngineOptions
from task_agent_backends.images.arguments import FLAGS, by_key, parse
from task_agent_backends.images.policy import Policy, reaches_host
from task_agent_backends.images.values import ContainerMount, Device, Port, Ulimit


def values(written):
    return [(argument.flag, argument.value) for argument in parse(written)]


def choose(arguments="", image="", **options):
    options = EngineOptions(image="base:1", **options)
    policy = Policy(options, "docker", {"TOKEN": "of the host"}, print)
    return policy.choose(ContainerRequest(image, tuple(shlex.split(arguments))))


@pytest.mark.parametrize(
    "written",
    [
        ["-e", "A=1"],
        ["--env", "A=1"],
        ["--env A=1"],
        ["-e A=1"],
        ["--env=A=1"],
        ["-eA=1"],
        [" -e  'A=1' "],
        "-e \\\r\n A=1",
    ],
)
def test_a_flag_may_be_written_in_any_usual_way(written):
    assert values(written) == [("--env", ("A", "1"))]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["-e", "A=hello --privileged"], [("A", "hello --privileged")]),
        (["--env=A=hello --privileged"], [("A", "hello --privileged")]),
        (["--ipc=host --shm-size 1g"], ["host", 1 << 30]),
        ("-it --rm --privileged=false", [True, True, True, False]),
        ("-m 1.5GB --memory-swap -1 --cpus .5", [3 << 29, -1, 0.5]),
        ("--ulimit memlock=-1 --ulimit nofile=1:2", [Ulimit("memlock", -1, -1), Ulimit("nofile", 1, 2)]),
        (
            "-v /a:/b:ro,z -v cache:/c",
            [ContainerMount("bind", "/a", "/b", True, ("z",)), ContainerMount("volume", "cache", "/c")],
        ),
        (
            "-v /scratch --tmpfs /t:size=1m",
            [ContainerMount("volume", "", "/scratch"), ContainerMount("tmpfs", "", "/t", False, ("size=1m",))],
        ),
        (["--mount", 'type=bind,"src=/a,b",dst=/c,readonly'], [ContainerMount("bind", "/a,b", "/c", True)]),
        ("-p 80 -p [::1]:8080:80/udp", [(Port("", None, 80, "tcp"),), (Port("::1", 8080, 80, "udp"),)]),
        (
            "-p 127.0.0.1::80 -p 1-2:3-4",
            [(Port("127.0.0.1", None, 80, "tcp"),), (("", 1, 3, "tcp"), ("", 2, 4, "tcp"))],
        ),
        ("--device /dev/fuse:r --entrypoint=", [Device("/dev/fuse", "/dev/fuse", "r"), ""]),
    ],
)
def test_values_are_read(written, expected):
    assert [value for _, value in values(written)] == expected


@pytest.mark.parametrize(
    ("written", "named"),
    [
        ("--shm_size=1g", "did you mean --shm-size"),
        ("--restart always", "'--restart' is not supported"),
        ("-P", "'-P' is not supported"),
        ("--memory", "--memory lacks its value"),
        ("--memory lots", "--memory cannot be 'lots'"),
        ("--network --privileged", "--network cannot be"),
        ("-p 70000", "1 to 65535"),
        ("-v /a:relative", "--volume cannot be"),
        ("--mount type=volume,dst=/x,volume-opt=device=/", "'volume-opt' is not supported"),
        ("-e 'A=1", "No closing quotation"),
        ("--rm ubuntu bash", "'ubuntu'"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(written, named):
    with pytest.raises(InvalidSpec, match=named):
        parse(written)


@pytest.mark.parametrize(
    "argument",
    [
        *("--privileged", "--pid=host", "--cap-add SYS_ADMIN", "--device /dev/sda", "--userns=host", "--uts=host"),
        *("--security-opt seccomp=unconfined", "--volumes-from other", "--network container:other", "--runtime kata"),
        *("--ipc container:other", "--network ns:/proc/1/ns/net", "--sysctl a=1", "--cgroup-parent /"),
    ],
)
def test_reaching_into_the_host_needs_the_queues_consent(argument):
    with pytest.raises(InvalidSpec, match=r"docker\.allow_privileged"):
        choose(argument)
    expected = parse(argument)
    assert choose(argument, allow_privileged=True).arguments == expected
    assert choose(argument, allow_arguments=(expected[0].flag,)).arguments == expected
    assert choose(image_arguments=argument).arguments == expected


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("mounts")
    for name in ("data/set", "data-other", "secret"):
        (root / name).mkdir(parents=True)
    (root / "data/out").symlink_to("../secret")
    (root / "data/in").symlink_to("set")
    return root / "data"


@pytest.mark.parametrize("tail", ["/../secret", "/out", "-other", "/in/../..", "/.."])
@pytest.mark.parametrize("form", ["-v {}:/x", "--mount type=bind,src={},dst=/x", "--env-file {}"])
def test_links_and_dots_do_not_get_round_allow_mounts(data, tail, form):
    with pytest.raises(InvalidSpec, match=r"docker\.allow_mounts"):
        choose(form.format(f"{data}{tail}"), allow_mounts=(str(data),))


def test_a_mount_may_be_allowed_for_reading_only(data):
    allowed = (f"{data}:ro", "models:ro")
    assert choose(f"-v {data}/in:/x:ro", allow_mounts=allowed).arguments[0].value.source == f"{data}/set"
    assert choose("-v models:/x:ro", allow_mounts=allowed).arguments
    for argument in (f"-v {data}:/x", "-v models:/x", "-v others:/x:ro"):
        with pytest.raises(InvalidSpec, match="allow_mounts"):
            choose(argument, allow_mounts=allowed)


def test_only_the_queue_sees_the_hosts_variables():
    assert by_key(choose(image_arguments="-e TOKEN -e UNSET -e B=${TOKEN}!").arguments) == {
        "environment": [("TOKEN", "of the host"), ("B", "of the host!")]
    }
    assert choose("-e 'B=$TOKEN'").arguments[0].value == ("B", "$TOKEN")
    with pytest.raises(InvalidSpec, match="allow_host_environment"):
        choose("-e TOKEN")
    assert choose("-e TOKEN", allow_host_environment=True).arguments[0].value == ("TOKEN", "of the host")


def test_an_env_file_may_have_a_bom_and_crlf(tmp_path):
    (tmp_path / "env").write_bytes(b"\xef\xbb\xbfA=1 $TOKEN\r\n\r\n  # note\r\nTOKEN\r\n")
    chosen = choose(image_arguments=f"--env-file {tmp_path}/env")
    assert by_key(chosen.arguments) == {"environment": [("A", "1 $TOKEN"), ("TOKEN", "of the host")]}


def test_the_queues_limits_outrank_the_tasks():
    said = []
    options = EngineOptions(image="base:1", arguments="-m 1g --cpus 1 --shm-size 1g")
    asked = ContainerRequest(arguments=("-m", "8g", "--cpu-quota=900000", "--shm-size=2g", "--gpus", "all"))
    chosen = Policy(options, "docker", {}, said.append).choose(asked)
    assert by_key(chosen.arguments) == {"mem_limit": 1 << 30, "cpus": 1, "shm_size": 2 << 30}
    assert [line.split(" is ")[0].split(" has ")[0] for line in said] == [
        "the task's --memory",
        "the task's --cpu-quota",
        "--gpus",
    ]


def test_default_arguments_go_with_the_default_image():
    assert choose(image_arguments="--ipc=host").arguments
    assert not choose(image="other:2", image_arguments="--ipc=host").arguments
    assert choose("--privileged", image="other:2", ignore_task_image=True)[:2] == ("base:1", [])


def test_lists_of_flags_restrict_a_task():
    with pytest.raises(InvalidSpec, match="forbid_arguments"):
        choose("--net=host", forbid_arguments=("network",))
    assert choose("-e A=1", argument_filters=("^--env$",)).arguments
    with pytest.raises(InvalidSpec, match="argument_filters"):
        choose("--ipc=host", argument_filters=("^--env$",))


@pytest.mark.parametrize("image", ['"python:3.12"', "python:3.12 --ipc=host", "-v", "a/../../containers", "Python"])
def test_a_malformed_image_is_refused_by_name(image):
    with pytest.raises(InvalidSpec, match="is no image name"):
        choose(image=image)


def test_images_may_be_restricted():
    allowed = ("registry.test:5000/team/*", "python")
    for image in ("registry.test:5000/team/a:1", "python:3.12", f"python@sha256:{'0' * 64}", "base:1"):
        assert choose(image=image, allow_images=allowed).image == image
    for image in ("registry.test:5000/other/a", "python:5000/evil", "pythonx"):
        with pytest.raises(InvalidSpec, match="allow_images"):
            choose(image=image, allow_images=allowed)


def test_a_queues_own_arguments_are_checked_when_it_is_loaded():
    with pytest.raises(ValueError, match="--shm-size"):
        EngineOptions(arguments=("--shmsize=1g",))


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
PIECES = [
    *FLAGS,
    "-v",
    "-e",
    "-it",
    "=",
    " ",
    ":",
    ",",
    "/",
    "..",
    "'",
    '"',
    "\n",
    "\0",
    "1",
    "g",
    "host",
    "type=bind",
    "src=/",
    "dst=/x",
]
WORDS = st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=5).map("".join), max_size=4)
VALUES = st.lists(st.sampled_from(PIECES[len(FLAGS) :]), max_size=6).map("".join)
PAIRS = st.tuples(st.sampled_from(list(FLAGS)), VALUES).map(list)


@given(TEXT)
def test_a_value_stays_text(text):
    for written in (["-e", f"A={text}"], [f"--env=A={text}"]):
        assert values(written) == [("--env", ("A", text))]


@given(WORDS | PAIRS)
def test_a_task_is_refused_or_stays_out_of_the_host(words):
    with suppress(InvalidSpec):
        policy = Policy(EngineOptions(image="base:1"), "docker", {"TOKEN": "of the host"}, print)
        for argument in policy.choose(ContainerRequest(arguments=tuple(words))).arguments:
            assert not reaches_host(argument)
            assert not (isinstance(argument.value, ContainerMount) and argument.value.source)
            assert "of the host" not in repr(argument.value)


@given(parts=st.lists(st.sampled_from(["..", ".", "", "set", "in", "out", "data", "secret", "new"]), max_size=6))
def test_an_allowed_mount_is_really_below_the_allowed_folder(data, parts):
    path = "/".join([str(data), *parts])
    try:
        source = choose(f"-v {path}:/x", allow_mounts=(str(data),)).arguments[0].value.source
    except InvalidSpec:
        assert not Path(path).resolve().is_relative_to(data)
    else:
        assert source == os.path.realpath(source) and Path(source).is_relative_to(data)


def test_a_path_may_hold_spaces_but_does_not_swallow_the_next_flag():
    arguments = parse(["--volume=/a:/b --ipc=host", "--volume=/my data - old:/c"])
    assert [argument.text for argument in arguments] == ["/a:/b", "host", "/my data - old:/c"]


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ("--env=A=1 --env=B=2", ["A=1", "B=2"]),
        ("--label=a=1 -v /x --rm", ["a=1", "/x", "true"]),
        ("--env=A=two words --epochs=3", ["A=two words --epochs=3"]),
        ("--env='A=1 --env=B=2'", ["A=1 --env=B=2"]),
    ],
)
def test_in_a_queues_list_a_known_flag_ends_a_variables_value(item, expected):
    assert [argument.text for argument in choose(image_arguments=(item,)).arguments] == expected


def test_a_tasks_quoted_value_stays_whole():
    assert [argument.text for argument in choose("--env='A=1 --env=B=2'").arguments] == ["A=1 --env=B=2"]
