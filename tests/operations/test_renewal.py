"""Tokens and certificates change while the server runs."""

import ssl
import urllib.error

import numpy as np
import pytest

import tensorsession as ts
from support.access import TOKENS, Authority, bearer, fetch, write_token_file

NEW = "token-of-eve-0123456789"


@pytest.fixture
def rewrite(wait_until):
    def write(server, path, text, said="read the token file again"):
        before = server.log().count(said)
        path.write_text(text)
        wait_until(lambda: server.log().count(said) > before)

    return write


def test_a_revoked_token_loses_its_connections_and_others_keep_theirs(start_server, tmp_path, rewrite):
    path = tmp_path / "tokens"
    path.write_text(f"ada {TOKENS['ada']}\nada {TOKENS['bob']}\n")
    server = start_server("--token-file", path, "--metrics-listen", "0")
    transports = "local", "tcp", "stream", "unary"
    revoked = [ts.connect(server.target, token=TOKENS["bob"], transport=each) for each in transports]
    blocked = [session.submit(session.staging_map(shared_name="none").pop) for session in revoked[:3]]
    with ts.connect(server.target, token=TOKENS["ada"]) as kept:
        jobs = kept.staging_map(shared_name="jobs")
        jobs.put(0, np.zeros(1))
        with jobs.take():  # it would end with its connection
            rewrite(server, path, f"ada {TOKENS['ada']}\neve {NEW}\n")
        assert jobs.stats().total_popped == 1

    for session in revoked:
        with pytest.raises(ts.errors.Unauthenticated):
            session.put(1)
        session.close()
    assert {type(future.exception(30)) for future in blocked} <= {ts.errors.Unauthenticated, ts.errors.Cancelled}
    assert [fetch(server, "metrics", bearer(token)).status for token in (TOKENS["bob"], NEW)] == [401, 200]
    ts.connect(server.target, token=NEW).close()
    assert "token-of-" not in server.log()


def test_a_bad_file_changes_nothing_and_an_empty_one_admits_nobody(start_server, tmp_path, rewrite):
    server = start_server("--token-file", path := write_token_file(tmp_path))
    rewrite(server, path, "ada short\n", "kept the earlier tokens: line 1")
    ts.connect(server.target, token=TOKENS["ada"]).close()

    rewrite(server, path, "# nobody\n")
    for token in (TOKENS["ada"], ""):
        with pytest.raises(ts.errors.Unauthenticated):
            ts.connect(server.target, token=token)


def test_a_second_tenant_does_not_join_the_first_ones_files(start_server, tmp_path, rewrite):
    (path := tmp_path / "tokens").write_text(f"ada {TOKENS['ada']}\n")
    server = start_server("--token-file", path, "--files-dir", tmp_path / "files")
    rewrite(server, path, f"ada {NEW}\nbob {TOKENS['bob']}\n")
    assert "a second tenant needs a restart" in server.log()
    ts.connect(server.target, token=NEW).close()
    with pytest.raises(ts.errors.Unauthenticated):
        ts.connect(server.target, token=TOKENS["bob"])


def test_every_port_takes_up_a_new_certificate_and_authority(start_server, tmp_path, wait_until, rewrite):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    old, new = Authority(tmp_path / "old"), Authority(tmp_path / "new")
    new.server_flags()
    (live := tmp_path / "live").symlink_to("old")  # as Kubernetes mounts a secret
    flags = [str(each).replace("/old/", "/live/") for each in (*old.server_flags(), "--tls-client-ca", old.path)]
    server = start_server(*flags, "--metrics-listen", "0")
    before, after = old.client("ada"), new.client("ada")
    with ts.connect(server.target, tls=before, transport="stream") as session:
        (tmp_path / "next").symlink_to("new")
        (tmp_path / "next").replace(live)
        wait_until(lambda: "read the TLS files again" in server.log())
        assert session.get(session.put(5)) == 5

    rewrite(server, live / "127.0.0.1.key", "half written", "kept the earlier TLS files")

    for transport in ("tcp", "stream"):
        ts.connect(server.target, tls=after, transport=transport).close()
    assert fetch(server, "metrics", tls=after).status == 200
    outdated = ts.Tls(ca=new.path, cert=before.cert, key=before.key)
    with pytest.raises(ts.errors.Unauthenticated):
        ts.connect(server.target, tls=outdated)
    with pytest.raises((ssl.SSLError, urllib.error.URLError, ConnectionError)):
        fetch(server, "metrics", tls=outdated)
