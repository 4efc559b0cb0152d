"""What one caller sent is not revealed to another, and only a key opens a route."""

import argparse

import pytest

from pyllmtp import InvalidOptionError
from pyllmtp.cli.serve import _keys
from tests.conftest import load
from tests.server.running import client_for, serving, wait_until

PROMPT = list(range(1000, 1100))


@pytest.fixture(scope="module")
def http():
    with serving(load(), keys=["ann", "bob"]) as url, client_for(url) as client:
        yield client


def test_each_key_and_each_salt_has_its_own_cache(http):
    def cached(key, **salt):
        body = {"prompt": PROMPT, "n_predict": 1} | salt
        reply = http.post("/completion", json=body, headers={"x-api-key": key}).json()
        assert "cache_salt" not in reply["generation_settings"]
        return reply["timings"]["cache_n"]

    for expected in 0, 99:
        counts = (
            cached("ann"),
            cached("bob"),
            cached("bob", cache_salt="a"),
            cached("ann", cache_salt="a"),
        )
        assert counts == (expected,) * 4


def test_a_stored_response_is_its_keys_alone(http):
    ann, bob = {"x-api-key": "ann"}, {"x-api-key": "bob"}
    stored = http.post(
        "/v1/responses", json={"input": "Hi", "max_output_tokens": 3}, headers=ann
    ).json()
    path = f"/v1/responses/{stored['id']}"
    for method, route in ("GET", path), ("GET", f"{path}/input_items"), ("DELETE", path):
        assert http.request(method, route, headers=bob).status_code == 404
    for body in (
        {"input": "Hi", "previous_response_id": stored["id"]},
        {"input": [{"type": "item_reference", "id": stored["output"][0]["id"]}]},
    ):
        statuses = [
            http.post("/v1/responses/input_tokens", json=body, headers=h).status_code
            for h in (ann, bob)
        ]
        assert statuses == [200, 400]


def test_a_key_files_comments_are_no_keys(tmp_path):
    args = argparse.Namespace(api_key=None, api_key_file=str(file := tmp_path / "keys"))
    file.write_bytes("\ufeffone\r\ntwo#2  # laptop\r\n  # old phone\r\n".encode())
    assert _keys(args) == ["one", "two#2"]
    file.write_text("one\ntwo laptop\n")
    with pytest.raises(InvalidOptionError, match="Line 2") as caught:
        _keys(args)
    assert "laptop" not in str(caught.value)


def test_no_file_of_a_page_opens_a_route_or_leads_out_of_its_folder(tmp_path):
    (folder := tmp_path / "page").mkdir()
    (folder / "slots").mkdir()
    for name in "index.html", "props", "tokenize", "slots/0", "../secret":
        (folder / name).write_text("a file")
    (folder / "link").symlink_to(tmp_path / "secret")
    with serving(load(), keys=["k"], page_folder=folder) as url, client_for(url) as http:
        assert http.get("/").text == "a file"
        assert http.get("/props").status_code == http.post("/tokenize", json={}).status_code == 401
        assert http.post("/slots/0?action=erase").status_code == 401
        assert http.get("/link").status_code == 404


def test_with_no_key_a_foreign_host_name_and_another_sites_page_are_refused():
    with serving(load(), origins=["https://chat.example"]) as url, client_for(url) as http:

        def status(path="/props", **headers):
            return http.get(
                path, headers={k.replace("_", "-"): v for k, v in headers.items()}
            ).status_code

        for host in (
            "localhost:1",
            "[::1]",
            "192.0.2.1",
            "pyllmtp:8080",
            "box.local",
            "chat.example",
        ):
            assert status(host=host) == 200
        assert status(host="page.example") == status(host="localhost.example:8080") == 403
        assert status(sec_fetch_site="cross-site") == status(sec_fetch_site="same-site") == 403
        link = {"sec_fetch_site": "cross-site", "sec_fetch_mode": "navigate"}
        assert (status("/", **link), status(**link)) == (200, 403)


def test_a_sleeping_servers_conversations_are_in_no_named_file(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    engine = load()
    with serving(engine, sleep_after=0.3, reload=load) as url, client_for(url) as http:
        http.post("/completion", json={"prompt": PROMPT, "n_predict": 1}).raise_for_status()
        wait_until(lambda: engine._loop._thread.stopping)
        assert not list(tmp_path.iterdir())
