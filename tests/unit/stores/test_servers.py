"""Stores on real servers, which the tests start on loopback."""

import os
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import pytest
from obstore.exceptions import GenericError

from kvstate import ConfigError, ReuseScope
from kvstate.stores.backends import open_store
from tests.unit.gpu.support import run
from tests.unit.stores.support import (
    PROMPT,
    Server,
    attach,
    failures,
    free_port,
    program,
    publish,
    restart,
    serve,
    valkey_server,
)
from tests.unit.stores.test_faults import in_a_child, warnings_in


@pytest.fixture
def valkey(tmp_path):
    with valkey_server(tmp_path) as server:
        yield server


@pytest.fixture
def s3(tmp_path, monkeypatch):
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = [program("weed"), "server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-s3.port.iceberg=0"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    settings = {"ENDPOINT": f"http://127.0.0.1:{ports['s3']}", "ALLOW_HTTP": "true"}
    for name, value in {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", **settings}.items():
        monkeypatch.setenv(f"AWS_{name}", value)  # the server takes its one user from these too
    server = Server(command, ports["s3"], tmp_path)
    try:
        server.url = "s3://bucket/some/prefix"
        for attempt in range(10):  # it makes the bucket, but fails the first writes that overlap
            with suppress(GenericError):
                items = [(f"{attempt}-{index}", [memoryview(b"!")]) for index in range(16)]
                open_store(server.url).put(items)
                break
        yield server
    finally:
        server.stop()


@pytest.fixture(params=["valkey", pytest.param("s3", marks=pytest.mark.slow)])
def server(request):
    return request.getfixturevalue(request.param)


def test_two_workers_share_a_server(server):
    scope, other = ReuseScope("adapter", "tenant"), list(range(50, 80))
    (one, first), (two, second) = (attach(server.url, 32, windows=(None, 6)) for _ in range(2))
    for cache, store, prompt in ((one, first, PROMPT), (two, second, other)):
        run(cache, prompt, scope)
        store.save(cache.pin(prompt, scope))
    assert (first.flush(), second.flush()) == (True, True)
    assert (serve(one, first, other, scope), serve(two, second, PROMPT, scope)) == (29, 29)
    one.release_scopes(salt="tenant")
    assert restart(server.url, other, scope, windows=(None, 6)) == 0
    assert failures(one) == failures(two) == {}


def test_a_server_keeps_the_protocol(server):
    store, buffer = open_store(server.url), memoryview(bytearray(4))
    for value in (b"ab", b"cd"):
        store.put(
            [("key", [memoryview(value), memoryview(b"!!")]), ("long", [memoryview(bytes(9))])]
        )
    store.touch(["absent", "key"])
    items = [(key, [buffer[:1], buffer[1:]]) for key in ("absent", "key", "long")]
    assert (list(store.get_into(items)), buffer.tobytes()) == ([None, 4, 9], b"ab!!")
    store.delete(["absent", "key"])
    assert store.exists(["key", "long"]) == [False, True]


def test_a_frozen_server_is_a_miss(server):
    publish(server.url, PROMPT)
    cache, store = attach(server.url)
    with server.frozen():
        fetch = store.prefetch(PROMPT, deadline=0.02)
        while not fetch.poll():
            time.sleep(0.001)
        assert (fetch.finish(), failures(cache)) == (0, {"deadline": 1})
    assert serve(cache, store, PROMPT) == 29


def test_another_process_hits_what_was_saved(valkey):
    assert os.waitpid(in_a_child(lambda: publish(valkey.url, PROMPT)), 0)[1] == 0
    assert restart(valkey.url.replace("valkey:", "redis:"), [*PROMPT, 7]) == 30


def test_a_restarted_server_is_filled_again(valkey, caplog):
    cache, store = attach(valkey.url)
    run(cache, PROMPT)
    store.save(PROMPT)
    assert store.flush()
    valkey.stop()
    assert [store.prefetch(range(50, 60)).finish() for _ in range(2)] == [0, 0]
    assert (failures(cache), len(warnings_in(caplog))) == ({"error": 2}, 1)
    valkey.start()
    store.save(PROMPT)
    assert (store.flush(), cache.stats().store_lost_blocks) == (True, 8)
    assert restart(valkey.url, PROMPT) == 29


def test_a_full_server_is_counted(tmp_path):
    with valkey_server(tmp_path, "--maxmemory", "1") as server:
        cache, store = attach(server.url)
        run(cache, PROMPT)
        store.save(PROMPT)
        assert (store.flush(), failures(cache)) == (False, {"full": 1})


def test_passwords_work_and_are_never_shown(tmp_path, caplog):
    with valkey_server(tmp_path, "--requirepass", "hunter2") as server:
        right, wrong = (server.url.replace("//", f"//:{word}@") for word in ("hunter2", "hunter3"))
        publish(right, PROMPT)
        assert (restart(right, PROMPT), restart(wrong, PROMPT)) == (29, 0)
    assert f"store='{server.url}'" in caplog.text
    assert "hunter" not in caplog.text


@pytest.mark.parametrize(
    "place",
    [
        "valkey://:hunter2/2@127.0.0.1",
        "redis://me:hunter2",
        "s3://id:hunter2@bucket",
        "x://:hunter2@y",
        "redis://:hunter2@127.0.0.1/first",
        "redis://127.0.0.1?pasword=hunter2",
        "redis:/:hunter2@127.0.0.1",
        "redis:hunter2@127.0.0.1",
        Path("valkey://:hunter2@127.0.0.1"),
        b"valkey://:hunter2@127.0.0.1",
    ],
    ids=repr,
)
def test_a_mistyped_url_is_refused_unquoted_and_makes_no_folder(place, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError) as refusal:
        open_store(place)
    assert "hunter" not in "".join(traceback.format_exception(refusal.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("extra", "client"), [("valkey", "valkey"), ("s3", "obstore")])
def test_a_missing_client_names_its_extra(extra, client, monkeypatch, run_cli):
    monkeypatch.setitem(sys.modules, client, None)
    status, _, error = run_cli("demo", "--store", f"{extra}://127.0.0.1")
    line = f"error: this store needs the {client} client: pip install 'kvstate[{extra}]'"
    assert (status, error.splitlines()) == (2, [line])
