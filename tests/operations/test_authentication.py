"""Tokens, TLS and mutual TLS, and what each mistake with them says."""

import os
import pickle
import shutil
import stat
import subprocess
import sys

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tensorsession as ts
from support.access import TOKENS, Authority, channel_to, fetch, unary, write_token_file
from support.servers import RunningServer, run_cli
from tensorsession._protocol.methods import METHODS, SERVICE
from tensorsession.v1.listing_pb2 import ListResourcesRequest
from tensorsession_server.listeners import tensorflow_master as master

TRANSPORTS = ["local", "tcp", "stream", "unary"]


@pytest.fixture(scope="module")
def encrypted(authority):
    running = RunningServer(*authority.server_flags())
    yield running
    running.stop()


@pytest.fixture(scope="module")
def mutual(authority):

    running = RunningServer(*authority.server_flags("tensors.test"), "--tls-client-ca", authority.path)
    yield running
    running.stop()


def named(tls):
    return ts.Tls(ca=tls.ca, cert=tls.cert, key=tls.key, server_name="tensors.test")


def refusal_of(*flags):
    """The one line of a server that does not start."""
    result = run_cli("serve", "--listen", "127.0.0.1:0", *flags)
    assert result.returncode and not result.stdout
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize("value", [None, "Bearer wrong-0123456789abcdef", "Bearer", f"Basic {TOKENS['ada']}"])
def test_every_call_of_every_door_needs_a_token(guarded, value):
    metadata = [("authorization", value)] if value else []
    paths = [f"/{SERVICE}/{method.name}" for method in METHODS[1:]]
    paths += [f"/{master.SERVICE}/{method.name.removeprefix('Master')}" for method in master.METHODS]
    with channel_to(guarded) as channel:
        calls = [channel.unary_unary(path).future(b"", metadata=metadata) for path in paths]
        calls.append(channel.stream_stream(f"/{SERVICE}/Stream")(iter(()), metadata=metadata))
        assert {call.code() for call in calls} == {grpc.StatusCode.UNAUTHENTICATED}


def test_health_needs_no_token(guarded):
    with channel_to(guarded) as channel:
        for service in ("", SERVICE):
            reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert reply.status == reply.SERVING
    result = run_cli("health", "--server", guarded.target)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("token", "reason"), [(None, "NO_TOKEN"), ("token-of-nobody-12345", "WRONG_TOKEN")])
def test_a_missing_or_wrong_token_is_told_at_once_and_not_repeated(guarded, transport, token, reason):
    with pytest.raises(ts.errors.Unauthenticated) as refusal:
        ts.connect(guarded.target, token=token, transport=transport, timeout=None)
    assert refusal.value.reason == reason
    assert "nobody" not in repr(refusal.value)


@pytest.mark.parametrize("token", ["Bearer token-of-ada", "token-of-ädä", b"token-of-ada"])
def test_a_malformed_token_is_refused_and_not_repeated(guarded, token):
    with pytest.raises(ts.errors.InvalidArgument) as refusal:
        ts.connect(guarded.target, token=token)
    assert "token-of" not in str(refusal.value)


def test_no_repr_or_pickle_has_the_token(guarded):
    with ts.connect(guarded.target, token=TOKENS["ada"]) as session:
        handle = session.put(np.arange(3))
        things = session, handle, session.staging_map(), session.tensor_array("int32"), session.stats()
        assert "token-of" not in repr(things)
        assert b"token-of" not in pickle.dumps(handle)


def test_the_token_comes_from_the_environment_unless_one_is_given(guarded, monkeypatch):
    with ts.connect(guarded.target, token=TOKENS["ada"]) as ada:
        monkeypatch.setenv("TENSORSESSION_TOKEN_FILE", str(guarded.token_file))
        ts.connect(guarded.target, session_id=ada.id).close()
        monkeypatch.setenv("TENSORSESSION_TOKEN", TOKENS["bob"] + "\r\n")
        with pytest.raises(ts.errors.NotFound):
            ts.connect(guarded.target, session_id=ada.id)
        ts.connect(guarded.target, session_id=ada.id, token=TOKENS["ada"]).close()
        with pytest.raises(ts.errors.Unauthenticated, match="needs a token"):
            ts.connect(guarded.target, token="")


def test_an_embedded_server_ignores_the_environment(monkeypatch):
    for name, value in {"TOKEN": "not a token", "TOKEN_FILE": "missing", "TLS": "1", "LISTEN": "nonsense:"}.items():
        monkeypatch.setenv(f"TENSORSESSION_{name}", value)
    with ts.connect() as session:
        assert session.target.startswith("127.0.0.1:")
        assert session.get(session.put(5)) == 5
    with pytest.raises(ts.errors.InvalidArgument, match="private server"):
        ts.connect(token=TOKENS["ada"])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_an_embedded_server_admits_the_processes_of_its_owner_alone():
    program = f"""
import os, sys, grpc
for user in (os.geteuid(), 65534):
    os.seteuid(user)
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(sys.argv[1], options) as channel:
        paths = "/{SERVICE}/GetServerInfo", "/{master.SERVICE}/CreateSession"
        calls = [channel.unary_unary(path).future(b"") for path in paths]
        calls.append(channel.stream_stream("/{SERVICE}/Stream")(iter(())))
        print(*{{call.code().name for call in calls}})
"""
    with ts.connect() as session:
        said = subprocess.run([sys.executable, "-c", program, session.target], capture_output=True, text=True)
    assert said.stdout.split() == ["OK", "UNAUTHENTICATED"], said.stderr


def test_the_anonymous_tenant_is_for_callers_with_no_token(start_server, tmp_path):
    server = start_server("--token-file", write_token_file(tmp_path), "--anonymous-tenant", "guests")
    assert [unary(server, ListResourcesRequest(), token).tenant for token in (None, TOKENS["bob"])] == ["guests", "bob"]
    with channel_to(server) as channel:
        assert channel.unary_unary(f"/{master.SERVICE}/CreateSession")(b"")
    assert unary(server, ListResourcesRequest()).session_count == 1
    with pytest.raises(ts.errors.Unauthenticated):
        ts.connect(server.target, token="token-of-nobody-12345")


def test_a_first_start_makes_a_private_token_file_and_a_second_keeps_it(start_server, tmp_path):
    path = tmp_path / "new" / "token"
    environment = os.environ | {"TENSORSESSION_TOKEN_FILE": str(path), "TENSORSESSION_CREATE_TOKEN_FILE": "1"}
    first = start_server(env=environment)
    token = path.read_text().strip()
    assert (stat.S_IMODE(path.stat().st_mode), os.listdir(path.parent)) == (0o600, ["token"])
    assert str(path) in first.log() and token not in first.log() and len(token) >= 32
    with pytest.raises(ts.errors.Unauthenticated):
        ts.connect(first.target)
    assert unary(start_server(env=environment), ListResourcesRequest(), token).tenant == "default"


def test_a_token_file_may_be_saved_on_windows_as_utf_8(guarded, tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(f"# ours\r\n\r\n ada\t{TOKENS['ada']}  # laptop\r\n".encode("utf-8-sig"))
    monkeypatch.setenv("TENSORSESSION_TOKEN_FILE", str(tmp_path / "token"))
    with ts.connect(guarded.target) as session:
        assert session.get(session.put(5)) == 5
    (tmp_path / "token").write_text(TOKENS["ada"], "utf-16")
    with pytest.raises(ts.errors.InvalidArgument, match="save it as UTF-8, and not as UTF-16"):
        ts.connect(guarded.target)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# nothing\n", "has no token"),
        ("ada hush\n", "line 1 of the token file"),
        ("hush-0123456789abcdef ada\n", "comes last"),
        ("ada hush-0123456789abcdef\nbob hush-0123456789abcdef\n", "line 2"),
        ("ada hush-0123456789abcdef\nproduction-cluster \n", "a tenant with no token"),
        ("a/b hush-0123456789abcdef\n", "the tenant"),
    ],
)
def test_a_bad_token_file_is_explained_and_not_quoted(tmp_path, text, cause):
    (tmp_path / "tokens").write_text(text)
    line = refusal_of("--token-file", tmp_path / "tokens")
    assert cause in line and "hush" not in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--listen 0.0.0.0:0", "--token-file"),
        ("--metrics-listen 0.0.0.0:0", "--allow-unauthenticated"),
        ("--listen 0.0.0.0:0 --token-file t --anonymous-tenant guests", "--anonymous-tenant"),
        ("--listen 0.0.0.0:0 --tls-cert c --tls-key k", "anyone who can reach"),
        ("--token-file missing", "cannot read the token file missing"),
        ("--create-token-file", "needs --token-file"),
        ("--tls-client-ca ca.pem", "--tls-cert and --tls-key"),
        ("--anonymous-tenant a/b", "letters"),
    ],
)
def test_unsafe_or_incomplete_flags_are_refused(flags, cause):
    assert cause in refusal_of(*flags.split())


def test_bad_tls_files_are_explained(authority):
    (cert, key), (_, other_key) = authority.issue("one.test"), authority.issue("two.test")
    assert "not a certificate and its private key" in refusal_of("--tls-cert", cert, "--tls-key", other_key)
    assert "holds no certificate" in refusal_of("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", key)
    with pytest.raises(ts.errors.InvalidArgument, match="cannot read the CA file"):
        ts.connect("127.0.0.1:0", tls=ts.Tls(ca="missing.pem"))
    with pytest.raises(ts.errors.InvalidArgument, match="not its contents"):
        ts.Tls(cert=cert, key=key.read_text())


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_tensors_cross_tls(encrypted, authority, transport):
    tensor = np.arange(500_000)
    with ts.connect(encrypted.target, tls=ts.Tls(ca=authority.path), transport=transport) as session:
        assert np.array_equal(session.get(session.put(tensor)), tensor)


def test_tls_comes_from_the_environment_or_from_flags(encrypted, authority, monkeypatch):
    assert run_cli("health", "--server", encrypted.target, "--tls-ca", authority.path).returncode == 0
    plain = run_cli("health", "--server", encrypted.target)
    assert plain.returncode == 1 and "uses TLS" in plain.stderr and plain.stderr.count("\n") == 1
    monkeypatch.setenv("TENSORSESSION_TLS_CA", str(authority.path))
    ts.connect(encrypted.target).close()


@pytest.mark.parametrize(("value", "on"), [("Yes", True), (" true ", True), ("OFF", False), ("0", False), ("", False)])
def test_a_switch_in_the_environment_may_be_a_word(encrypted, server, authority, monkeypatch, value, on):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    monkeypatch.setenv("TENSORSESSION_TLS", value)
    ts.connect((encrypted if on else server).target).close()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ssl_cert_file_is_trusted(encrypted, authority, monkeypatch, transport):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    with ts.connect(encrypted.target, tls=True, transport=transport) as session:
        assert session.get(session.put(5)) == 5


def openssl_certificate(folder, name, key, signer=None):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    cert = folder / f"{name}.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", *key.split(), "-keyout", cert.with_suffix(".key")]
    command += ["-out", cert, "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command += ["-CA", signer, "-CAkey", signer.with_suffix(".key")] if signer else []
    subprocess.run(command, check=True, capture_output=True)
    return cert, cert.with_suffix(".key")


@pytest.mark.parametrize(
    ("kind", "options"), [("Ed25519", "ed25519"), ("P-521", "ec -pkeyopt ec_paramgen_curve:P-521")]
)
def test_a_key_that_grpc_cannot_use_is_named(mutual, authority, tmp_path, kind, options):
    cert, key = openssl_certificate(tmp_path, "odd", options)
    assert f"a key of type {kind}" in refusal_of("--tls-cert", cert, "--tls-key", key)
    with pytest.raises(ts.errors.Unauthenticated, match=f"client certificate .* key of type {kind}"):
        ts.connect(mutual.target, tls=named(ts.Tls(ca=authority.path, cert=cert, key=key)))


def test_an_authority_that_grpc_cannot_use_is_named(start_server, tmp_path):
    signer, signer_key = openssl_certificate(tmp_path, "signer", "ed448")
    assert "key of type Ed448" in refusal_of("--tls-cert", signer, "--tls-key", signer_key)
    cert, key = openssl_certificate(tmp_path, "leaf", "ec -pkeyopt ec_paramgen_curve:P-256", signer)
    with pytest.raises(ts.errors.FailedPrecondition, match="gRPC does not trust the certificate"):
        ts.connect(start_server("--tls-cert", cert, "--tls-key", key).target, tls=ts.Tls(ca=signer))


def test_each_tls_mismatch_is_named(encrypted, guarded, authority):
    for server, tls, cause in (
        (encrypted, False, "uses TLS, and this client does not"),
        (guarded, True, "this client uses TLS"),
        (encrypted, True, "cannot be trusted: unable to get local issuer"),
        (encrypted, ts.Tls(ca=authority.path, server_name="other.test"), "cannot be trusted: Hostname mismatch"),
    ):
        with pytest.raises(ts.errors.FailedPrecondition, match=cause) as refusal:
            ts.connect(server.target, tls=tls)
        assert refusal.value.reason == "TLS_MISMATCH"


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_client_certificate_names_the_tenant(mutual, authority, transport):
    def connect(name, common_name=None, **options):
        tls = named(authority.client(name, common_name))
        return ts.connect(mutual.target, tls=tls, transport=transport, **options)

    with connect("laptop.test", "ada") as ada:
        connect("ada", session_id=ada.id).close()  # with no common name, the first other name counts
        with pytest.raises(ts.errors.NotFound):
            connect("ada", "bob", session_id=ada.id)


def test_mutual_tls_refuses_no_certificate_and_a_strangers(mutual, authority, tmp_path):
    stranger = Authority(tmp_path).client("ada")
    for tls, cause in (
        (ts.Tls(ca=authority.path), "needs a client certificate"),
        (ts.Tls(ca=authority.path, cert=stranger.cert, key=stranger.key), "does not accept"),
    ):
        with pytest.raises(ts.errors.Unauthenticated, match=cause):
            ts.connect(mutual.target, tls=named(tls))
    with pytest.raises(ts.errors.FailedPrecondition, match="uses TLS"):
        ts.connect(mutual.target)


def test_the_metrics_port_has_the_same_tls(start_server, authority):
    server = start_server(*authority.server_flags(), "--tls-client-ca", authority.path, "--metrics-listen", "0")
    anonymous = ts.Tls(ca=authority.path)
    assert [fetch(server, path, tls=anonymous).status for path in ("healthz", "metrics", "")] == [200, 401, 401]
    for tls in (authority.client("laptop.test", "ada"), authority.client("ada")):
        assert 'tensorsession_sessions{tenant="ada"}' in fetch(server, "metrics", tls=tls).text
