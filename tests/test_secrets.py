"""Secrets among an environment's arguments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from upside.core.secrets import PLACEHOLDER, missing_secrets, redacted, without_secrets

SECRET = "k8f2q7"
HOLDERS = [
    *({name: SECRET} for name in ("api_key", "DB_PASSWORD", "apiKey", "X-Api-Key", "authToken")),
    {"credentials": {"user": SECRET}},
    {"client_secret": [SECRET]},
    f"postgres://user:{SECRET}@host:5432/plant",
    f"redis://:a@b/{SECRET}@host",
    f"https://host/data?week=1&token={SECRET}",
    f"host=plant password='a {SECRET}'",
]


def nested(inner):
    return st.one_of(st.tuples(inner), st.lists(inner, min_size=1), inner.map(lambda x: {3: x}))


@given(st.recursive(st.sampled_from(HOLDERS), nested, max_leaves=4))
def test_a_secret_is_found_at_any_depth(holder):
    kwargs = {"length": 4, "connection": holder}
    clean = without_secrets(kwargs)
    assert SECRET not in repr(clean) and SECRET in repr(kwargs)
    assert without_secrets(clean) == clean
    assert (missing_secrets(clean), missing_secrets(kwargs)) == (["connection"], [])
    assert SECRET not in redacted(f"cannot connect with {holder}", kwargs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"url": "https://user@host:8080/a@b", "shape": (2, [3]), "key": "left"},
        {"token": None, "use_token": True},
    ],
)
def test_everything_else_stays_as_it_is(kwargs):
    assert without_secrets(kwargs) == kwargs


def test_only_the_password_of_a_url_is_hidden():
    assert without_secrets({"db": "pg://me:pw@host/a"}) == {"db": f"pg://me:{PLACEHOLDER}@host/a"}


def test_a_short_secret_is_hidden_where_the_arguments_are_quoted():
    text = redacted("step 1 of {'token': 1}", {"token": 1})
    assert text == f"step 1 of {{'token': '{PLACEHOLDER}'}}"
