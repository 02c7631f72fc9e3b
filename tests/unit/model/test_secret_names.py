"""Which values count as secret."""

import json
import random
import string
import uuid

import pytest

from task_agent.model.secrets import mask_secrets, secrets_in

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
    "given",
    [
        {"HF_TOKEN": "s3cr3t"},
        {"AWS_SECRET_ACCESS_KEY": "s3cr3t"},
        {"WANDB_API_KEY": "s3cr3t"},
        {"PGPASSWORD": "s3cr3t"},
        {"git": {"logins": [{"password": "s3cr3t"}]}},
        ["-e", "DB_PASS=s3cr3t"],
        ["--env=API_TOKEN=s3cr3t"],
        {"PIP_INDEX_URL": "https://me:s3cr3t@index.example/simple"},
    ],
)
def test_secrets_are_known_by_name_or_place(given):
    assert "s3cr3t" in set(secrets_in(given))
    assert "s3cr3t" not in str(mask_secrets(given))


def test_ordinary_settings_are_no_secrets():
    ordinary = {
        "TOKENIZERS_PARALLELISM": "false",
        "MAX_TOKENS": "4096",
        "SSH_AUTH_SOCK": "/run/agent",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/key.json",
        "PWD": "/home/me",
        "REMOTE": "ssh://git@git.example:2222/r.git",
    }
    assert list(secrets_in(ordinary)) == []
