"""Telling a secret from an ordinary setting, by its name and its value.

A name such as DB_PASSWORD or OPENAI_API_KEY is enough. KEY and TOKEN also have everyday meanings, as in
METRIC_KEY=val_loss and PAD_TOKEN=<pad>, so under those names the value decides.
"""

import re
from enum import Enum, auto
from functools import lru_cache


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSWORD_ENDINGS = ("password", "passwd", "passphrase", "secret", "apikey", "apitoken", "authtoken", "accesstoken")
_AMBIGUOUS_WORDS = _words("auth authorization credential credentials key pass pat pwd token")
# Before "key" or "token", these mean a credential.
_LOGIN_WORDS = _words(
    "access account admin api app auth bearer bot client deploy encryption gh git github gitlab hf hub "
    "huggingface licence license master private refresh secret signing slack wandb"
)
# Before "token" or "pass", these mean a machine-learning setting.
_MODEL_WORDS = _words(
    "audio backward bos class cls end eos eot first forward image instance last mask max min multi n new num pad "
    "padding per placeholder second sep single special start stop trigger unk video"
)
# An option that begins with one of these, as --use-auth-token does, usually takes no value.
_SWITCH_WORDS = _words("ask no skip use with")
# After any of the words above, these say that the value only describes the secret, as in PASSWORD_FILE.
_METADATA_WORDS = _words(
    "arn backend cmd command count dir enabled endpoint env expiry field file filename folder format header helper "
    "host id ids len length limit method mode name path policy port prefix provider required scheme size sock stdin "
    "timeout ttl type uri url user username var version"
)
_PLACEHOLDERS = _words("default disabled dummy empty enabled false no none null off on true unset unused yes")

_NAME_WORD = r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_PATH = r"(~|\.\.?|/[a-z]{3,})/[\w./@-]+"
_NUMBER_OR_MARKER = r"[-+]?(\d{1,7}(\.\d*)?|\.\d+)([eE][-+]?\d+)?[kKmM]?|<[^<>\s]{1,30}>|\[[A-Za-z_]{1,20}\]"
_SHORT_WORD = r"[A-Za-z][a-z]{0,7}"
# Signs of a value that was generated at random, or that calls itself a secret.
_OPAQUE = r"(?i)[a-z]{16}|\d{8}|[a-z]\d{4}|[bcdfgjklmnpqrstvwxz]{6}|secret|passw|=$"


class _Rule(Enum):
    """Which values count as secret under a given name."""

    NEVER = auto()
    UNLESS_WORDS = auto()
    UNLESS_ONE_WORD = auto()
    UNLESS_NUMBER = auto()
    ALWAYS = auto()


def looks_secret(name: str, value: str) -> bool:
    """Return whether `value` is a secret, given the name of the variable, option or setting that holds it."""
    rule, value = _rule_for(name), value.strip()
    if rule is _Rule.NEVER or not value or value.lower() in _PLACEHOLDERS:
        return False
    if rule is _Rule.ALWAYS:
        return True
    if re.fullmatch(_NUMBER_OR_MARKER, value) or re.fullmatch(_PATH, value):
        return False
    if rule is _Rule.UNLESS_ONE_WORD:
        return not re.fullmatch(_SHORT_WORD, value) or bool(re.search(_OPAQUE, value))
    return rule is _Rule.UNLESS_NUMBER or not _reads_as_words(value)


def may_name_secret(name: str) -> bool:
    """Return whether any value would be a secret under this name."""
    return _rule_for(name) is not _Rule.NEVER


@lru_cache(maxsize=1024)
def _rule_for(name: str) -> _Rule:
    """Return the rule for a name. Its last word that can stand for a secret decides, with the words around it."""
    words = [word.lower() for word in re.findall(_NAME_WORD, name)]
    if words[-2:] == ["connection", "string"]:
        return _Rule.ALWAYS
    if name.lower().endswith(".token"):  # what comes before is a section of a configuration, as in db.token
        return _Rule.UNLESS_NUMBER
    for index in reversed(range(len(words))):
        word, before, after = words[index], words[:index], words[index + 1 :]
        if word in _METADATA_WORDS:
            return _Rule.UNLESS_WORDS if "secret" in before else _Rule.NEVER  # Vault's SECRET_ID is one
        if word.endswith(_PASSWORD_ENDINGS):
            return _Rule.ALWAYS
        if word in _AMBIGUOUS_WORDS or word.endswith("token"):
            return _rule_for_ambiguous(word, before, after)
    return _Rule.NEVER


def _rule_for_ambiguous(word: str, before: list[str], after: list[str]) -> _Rule:
    if word == "pwd":
        return _Rule.ALWAYS if before else _Rule.NEVER  # by itself, it is the working folder
    if _SWITCH_WORDS.intersection(before[:1]) or _MODEL_WORDS.intersection(before[-1:]):
        return _Rule.UNLESS_WORDS
    if word in ("key", "token") and _LOGIN_WORDS.intersection(before[-1:]):
        return _Rule.UNLESS_NUMBER if after else _Rule.ALWAYS
    if word == "pass" and before and not after:
        return _Rule.ALWAYS
    if word == "key" or after:
        return _Rule.UNLESS_WORDS
    return _Rule.UNLESS_ONE_WORD if before or word == "auth" else _Rule.UNLESS_NUMBER


def _reads_as_words(value: str) -> bool:
    """Return whether it looks like what people write: val_loss, metrics/mAP50, runs/2024/train-00001.parquet."""
    if re.search(_OPAQUE, value):
        return False
    parts = re.findall(r"[A-Za-z\d]+", value)
    # Random text keeps changing between capitals, small letters and digits.
    changes = len(re.findall(rf"{_NAME_WORD}|\d+", value)) - len(parts)
    return changes <= 2
