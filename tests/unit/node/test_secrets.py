"""Which values are secret, and that no way of printing one gets past the mask."""

import html
import json
import logging
import random
import shlex
import string
import subprocess
import uuid
from urllib.parse import quote, urlencode

import pytest
import yaml

from task_agent.backend import Exited
from task_agent.model.logs import Cursor, Part
from task_agent.model.secrets import mask_secrets, secrets_in
from task_agent.node.attempts.folder import AttemptFolder
from task_agent.node.disk.files import append
from task_agent.node.logs.daemon_log import MaskingFormatter
from task_agent.node.logs.reading import read_log
from task_agent.node.logs.secret_list import add_secrets
from task_agent.node.logs.trimming import trim_log
from task_agent.node.paths import Paths
from task_agent.worker.closing import outcome_of

SECRET = "CANARY123456"


@pytest.fixture
def folder(tmp_path):
    folder = AttemptFolder.of(Paths(tmp_path / "config", tmp_path / "state", tmp_path / "cache"), "1.1")
    folder.create()
    return folder


def shown(folder, max_bytes=1 << 20, **options):
    seen, cursor = b"", Cursor()
    while not (chunk := read_log(folder, cursor, True, max_bytes, **options)).done:
        seen, cursor = seen + chunk.data, chunk.next
    return seen


ORDINARY = """
    METRIC_KEY=val_loss MAX_TOKEN=1024 PAD_TOKEN=<pad> EOS_TOKEN=<|endoftext|> CLS_TOKEN=[CLS] STOP_TOKEN=Observation
    SORT_KEY=eval/f1 MONITOR_KEY=metrics/mAP50-95(B) KEY=accuracy LABEL_KEY=cellType MODEL_KEY=resnet50_v2
    S3_KEY=runs/2024/train-00001.parquet CACHE_KEY=v2-train FORWARD_PASS=fused NUM_PASS=1000 CONCEPT_TOKEN=painting
    PAD_TOKEN_ID=50256 TOKEN_BUDGET=200000 TOKEN_DROPOUT=0.15 TOKEN_POOLING=mean KEY_COLUMN=user_id AUTH=basic
    SSH_KEY=/home/me/.ssh/id_ed25519 PASSWORD_FILE=/run/db SECRET_NAME=wandb-login OPENAI_API_KEY=EMPTY MONKEY=9fQx27Lm
    HF_HUB_DISABLE_IMPLICIT_TOKEN=true AUTH_METHOD=oauth2 OLDPWD=/home/me API_TOKEN_RETRIES=1000 sortKey=createdAt
"""
SECRETS = """
    DB_PASSWORD=hunter2 DB_PASSWORD=postgres DB_PASSWORD_PROD=123456 DB_PASS=swordfish MYSQL_PWD=letmein
    WANDB_KEY=0123456789abcdef0123456789abcdef01234567 HF_TOKEN_WRITE=hf_abcdefgh OPENAI_API_KEY_2=sk-test-value
    API_KEY2=swordfish SECRET_KEY_BASE=plain COMET_KEY=9fQx27LmZr04 MY_TOKEN=hunter2 MY_TOKEN=my-test-token
    MY_KEY=s3cr3t DJANGO_KEY=my-secret-key token=abcdef GITHUB_PAT=github_pat_11AB0x HFTOKEN=hf_Qw3rTy apiKey=plain
    VAULT_SECRET_ID=6a174c20-f6de-a53c-74d2-6018fcceff64 IMAGE_API_KEY=swordfish AZURE_CONNECTION_STRING=Account
    AWS_SECRET_ACCESS_KEY=/abc/defGHI USE_AUTH_TOKEN=hf_QwErTyUiOp12aS MY_KEY=CANARY123456
"""


@pytest.mark.parametrize("assignment", ORDINARY.split() + SECRETS.split())
def test_a_secret_is_told_from_an_ordinary_value_wherever_it_is_given(assignment):
    name, value = assignment.split("=")
    option = "--" + name.replace("_", "-")
    places = [{name: value}, [option, value], [f"{option}={value}"], [f"+db.{assignment}"]]
    places += [["sh", "-c", f"train {option} '{value}' && evaluate"], [json.dumps({name: value})]]
    for given in places:
        assert set(secrets_in(given)) == ({value} if assignment in SECRETS.split() else set()), given


def test_generated_keys_are_secret_under_a_name_that_does_not_settle_it():
    rng = random.Random(0)
    alphabets = (string.hexdigits[:16], string.ascii_letters, string.ascii_letters + string.digits + "+/-_")
    keys = ["".join(rng.choices(alphabet, k=size)) for alphabet in alphabets for size in (24, 40) for _ in range(500)]
    keys += [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(500)]
    assert [key for key in keys if not any(secrets_in({"SERVICE_KEY": key}))] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["--password", "two words", "--lr", "0.1"], ["--password", "********", "--lr", "0.1"]),
        (["--password=it's two"], ["--password=********"]),
        (["--password", "$UPER"], ["--password", "********"]),
        (["sh", "-c", f"HF_TOKEN={SECRET} python t.py"], ["sh", "-c", "HF_TOKEN=******** python t.py"]),
        (["-H", f"Authorization: Bearer {SECRET}"], ["-H", "Authorization: Bearer ********"]),
        (["sh", "-c", 'login --password "$PASSWORD"'], None),
        (["-c", "f(token=os.environ['HF_TOKEN'], key=len)"], None),
        (["--token", "{token}"], None),
        (["--use-auth-token", "train.py"], None),
        (["--password", "--verbose"], None),
    ],
)
def test_a_command_is_shown_without_its_secrets_and_otherwise_whole(command, expected):
    assert mask_secrets(command) == (expected or command)


def test_a_command_that_was_cut_within_a_secret_is_named_without_that_word():
    cut = f"python {'x' * 185} {SECRET}"[:200]
    message = outcome_of(Exited(0, killed=(cut,)), None).message
    assert "python xxx" in message and "CANARY" not in message


def bash(script, value):
    return subprocess.run(["bash", "-c", script, "", value], capture_output=True, env={"LC_ALL": "C.UTF-8"}, text=True)


PRINTERS = {
    "strip": str.strip,
    "repr": repr,
    "repr within a text": lambda value: repr(f'he said "{value}"'),
    "ascii": ascii,
    "bytes": lambda value: str(value.encode()),
    "json": json.dumps,
    "json in UTF-8": lambda value: json.dumps(value, ensure_ascii=False),
    "repr of json": lambda value: repr(json.dumps({"a": value})),
    "url": quote,
    "query": lambda value: urlencode({"a": value}),
    "shlex": shlex.quote,
    "html": html.escape,
    "yaml": lambda value: yaml.dump(value, allow_unicode=True),
    "set -x": lambda value: bash('set -x; : "$1"', value).stderr,
    "printf %q": lambda value: bash('printf %q "$1"', value).stdout,
}


@pytest.mark.parametrize("printer", PRINTERS)
def test_a_secret_is_masked_however_it_is_printed(folder, printer):
    secrets = [f"CANARY{odd}{n}CANARY{end}" for n, odd in enumerate("\\ä'\"/ &<😀$") for end in ("", " ")]
    secrets.append("CANARY '\"\\ä/+CANARY")
    add_secrets(folder, secrets[1::2] + secrets[-1:])  # each with a space at its end, which a program may trim
    text = "\n".join(map(PRINTERS[printer], secrets))
    append(folder.log(Part.TASK), text.encode())
    assert len(shown(folder, 7)) == len(text.encode())
    assert b"CANARY" not in shown(folder, 7)
    assert "CANARY" not in mask_secrets(text, secrets)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut within a line": lambda path: path.write_bytes(path.read_bytes()[:-3]),
    "cut at a line": lambda path: path.write_bytes(path.read_bytes().rpartition(b"\n")[0]),
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(9)),
    "changed": lambda path: path.write_bytes(path.read_bytes().replace(b"CANARY", b"CANARX")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_the_log_is_masked_and_whole_with_any_one_file_of_the_list_damaged(folder, damage):
    add_secrets(folder, ["A first one", SECRET])
    append(folder.log(Part.TASK), f"a {SECRET} b".encode())
    for path in folder.secrets.parent.glob("*secrets*"):
        whole = path.read_bytes()
        DAMAGE[damage](path)
        assert shown(folder) == b"a ************ b"
        path.write_bytes(whole)


def test_the_log_is_held_back_when_every_copy_of_the_list_is_damaged(folder):
    add_secrets(folder, [SECRET])
    append(folder.log(Part.TASK), f"a {SECRET} b".encode())
    for path in folder.secrets.parent.glob("*secrets*"):
        path.write_bytes(b"")
    add_secrets(folder, ["a later one"])
    assert shown(folder).startswith(b"\n[task-agent: 16 bytes left out: they may hold secrets")


def test_a_list_in_the_first_stored_format_is_read_and_added_to(folder):
    folder.secrets.write_text(f'\n"{SECRET}"')
    append(folder.log(Part.TASK), f"{SECRET} later".encode())
    assert shown(folder) == b"************ later"
    add_secrets(folder, ["later"])
    assert shown(folder) == b"************ *****"


@pytest.mark.parametrize("max_bytes", [5, 1 << 20])
def test_what_a_power_cut_zeroed_is_named_and_shows_no_part_of_a_secret(folder, max_bytes):
    add_secrets(folder, [SECRET])
    written = b"a\0b CANARY12" + bytes(5000) + b"NARY123456 c\n" + bytes(3 << 20)
    append(folder.log(Part.TASK), written)
    lines = [line.partition(b" left out")[0] for line in shown(folder, max_bytes).splitlines()]
    assert lines == [b"a\0b ********", b"[task-agent: 5000 bytes", b"********** c", b"", b"[task-agent: 3145728 bytes"]
    assert shown(folder, keep_zeros=True) == written


@pytest.mark.parametrize("record", [None, b"", b"\0\0\0\0", b"32768", b"32768 25", b"32768 256723"])
def test_a_cut_log_reads_sensibly_when_the_record_of_the_cut_is_damaged(folder, record):
    add_secrets(folder, [SECRET])
    append(folder.log(Part.TASK), f"{SECRET} ".encode() * 200_000 + b"the end")
    trim_log(folder, 1 << 16)
    folder.log_gap.unlink() if record is None else folder.log_gap.write_bytes(record)
    head, *notices, tail = filter(None, shown(folder, keep_zeros=True).split(b"\n"))
    assert set(head) | set(tail.removesuffix(b"the end")) == set(b"* ")
    assert min(len(head), len(tail)) > 32_000
    assert notices and all(b"bytes left out" in notice for notice in notices)
    trim_log(folder, 1 << 16)
    assert b"the log is over max_log_size" in shown(folder)


def test_the_daemons_log_hides_the_secrets_of_attempts_in_tracebacks(folder):
    add_secrets(folder, ["CANARY\\daemon"])
    error = ValueError(["CANARY\\daemon", "https://me:CANARY-other@host/x"])
    record = logging.LogRecord("", logging.ERROR, "", 0, "setup failed", (), (ValueError, error, None))
    assert MaskingFormatter().format(record) == "setup failed\nValueError: ['********', 'https://me:********@host/x']"
