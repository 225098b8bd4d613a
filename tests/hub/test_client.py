"""The client's transports, its gate, and what it makes of the library's errors."""

import logging
import random
import struct
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

from plimsoll import InputError
from plimsoll.hub.repo import Repo
from plimsoll.hub.retries import HubError
from plimsoll.hub.upload import upload_verified
from plimsoll.storage.contents import entry_of
from support.hub import READ_ONLY_TOKEN, TOKEN, drop, refuse
from support.hub_state import flipped

NAME = "owner/files"
# Xet compresses each of these in another way.
FLOATS = struct.pack("<50001f", *random.Random(0).choices(range(1000), k=50_001))
CONTENTS = {"floats": FLOATS, "noise": random.Random(0).randbytes(200_000), "text": b"plum " * 40_000}


@pytest.fixture
def repo(hub):
    hub.create(NAME)
    return Repo(NAME, patience=60)


def send(repo, content=FLOATS, name="weights"):
    Path(name).write_bytes(content)
    upload_verified(repo, "Add", {f"{name}.safetensors": (Path(name), entry_of(content))})


def test_files_arrive_by_xet_which_sends_no_bytes_twice(hub, xet, repo):
    for name, content in [*CONTENTS.items(), ("again", FLOATS)]:
        send(repo, content, name)
        assert hub.repo(NAME).read(f"{name}.safetensors") == content
    assert (hub.count("xorb"), hub.count("put")) == (3, 0)


def test_what_xet_delivered_wrong_is_really_sent_again(hub, xet, repo):
    def spoil(request, serve):
        reply = serve()
        for chunks in hub.routes.cas.xorbs.values():
            chunks[0] = flipped(chunks[0])
        return reply

    hub.fail("xorb", spoil)
    send(repo)
    assert (hub.repo(NAME).read("weights.safetensors"), hub.count("purge")) == (FLOATS, 1)
    send(repo, CONTENTS["text"], "next")
    assert (hub.count("xorb"), hub.count("put")) == (2, 1)


def test_so_is_what_xet_remembers_and_the_hub_has_dropped(hub, xet, repo):
    send(repo)
    repo.purge([entry_of(FLOATS).sha256])
    hub.routes.cas.xorbs.clear()
    send(repo)
    assert hub.repo(NAME).read("weights.safetensors") == FLOATS


@pytest.mark.parametrize(
    ("cause", "said"),
    [("token", r"403, You don't have the rights.*\n.*token"), ("quota", "quota is used up"), ("store", "HTTP 403")],
)
def test_a_refusal_under_xet_is_named_at_once(hub, xet, repo, monkeypatch, caplog, cause, said):
    if cause == "token":
        monkeypatch.setenv("HF_TOKEN", READ_ONLY_TOKEN)
    elif cause == "quota":
        hub.routes.quota = 0
    else:
        hub.fail("xorb", refuse(403), times=None)
    with pytest.raises(HubError, match=said):
        send(repo)
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("route", ["xet_token", "xorb", "shard"])
@pytest.mark.parametrize("fault", [refuse(503), refuse(429), drop], ids=["503", "429", "drop"])
def test_an_outage_under_xet_is_sat_out(hub, xet, repo, route, fault):
    hub.fail(route, fault, times=2)
    send(repo)
    assert (hub.repo(NAME).read("weights.safetensors"), hub.count("put")) == (FLOATS, 0)


@pytest.mark.parametrize(("method", "raised"), [("create_commit", RuntimeError), ("preupload_lfs_files", HubError)])
def test_a_runtime_error_is_no_outage(repo, method, raised):
    with mock.patch.object(huggingface_hub.HfApi, method, side_effect=RuntimeError("A bug")) as call:
        with pytest.raises(raised, match="A bug"):
            send(repo)
        assert call.call_count == 1


def test_the_callers_own_client_is_kept_and_gets_timeouts(hub):
    seen, before = [], _http._GLOBAL_CLIENT_FACTORY
    hub.create(NAME)
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(headers={"Via": "proxy"}, event_hooks={"response": [seen.append]}, timeout=None)
    )
    try:
        repo = Repo(NAME)
        huggingface_hub.close_session()
        repo.head()
    finally:
        huggingface_hub.set_client_factory(before)
    assert hub.requests[-1].headers["Via"] == "proxy"
    assert seen[-1].request.extensions["timeout"]["read"] == 90


def test_no_credential_is_in_a_message_or_the_librarys_log(hub, repo, caplog, monkeypatch):
    def signed(request, serve):
        reply = serve()
        reply["objects"][0]["actions"]["upload"]["href"] += "?Signature=secret"
        return reply

    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    hub.fail("batch", signed)
    hub.fail("put", refuse(503))
    hub.fail("commit", refuse(503, f"{TOKEN} is busy"))
    hub.fail("commit", refuse(400, f"See https://ann:secret@host/?token={TOKEN}"))
    with pytest.raises(HubError, match="See https://host/") as refusal:
        send(repo)
    said = caplog.text + str(refusal.value)
    assert ("PUT http" in said, "secret" in said, TOKEN in said) == (True, False, False)


def test_a_repo_is_created_private_and_a_public_one_is_only_deleted_from(hub):
    assert (Repo("ann/new").ensure_writable(), Repo("ann/open", public=True).ensure_writable()) == (True, False)
    assert (hub.repo("ann/new").private, hub.repo("ann/open").private) == (True, False)
    for attempt in (Repo.ensure_writable, send):
        with pytest.raises(InputError, match=r"ann/open is public.*\n.*--public"):
            attempt(Repo("ann/open"))
    assert hub.count("preupload") == 0
    send(Repo("ann/open", public=True))
    Repo("ann/open").commit("Delete", delete=["weights.safetensors"])
    assert Repo("ann/new", public=True).ensure_writable()


def test_a_page_in_place_of_the_hubs_answer_is_an_outage(hub, repo):
    for route in ("info", "preupload", "batch", "commit", "paths_info"):
        hub.fail(route, lambda *_: b"<html>Sign in to the network</html>")
    send(repo)
    assert hub.repo(NAME).read("weights.safetensors") == FLOATS
    hub.fail("info", lambda *_: b"<html>", times=None)
    with pytest.raises(HubError, match="the answer is not the Hub's"):
        Repo(NAME, patience=0.01).head()


def test_a_name_or_a_token_that_the_hub_cannot_have_is_refused(hub, monkeypatch):
    for name in ("owner/a--b", "owner/a.git", "owner/a-", "owner/" + "a" * 97):
        with pytest.raises(InputError, match="No repo can be called"):
            Repo(name).ensure_writable()
    monkeypatch.setenv("HF_TOKEN", f"\u201c{TOKEN}\u201d")
    with pytest.raises(HubError, match="curly quote"):
        Repo(NAME)
