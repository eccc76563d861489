import pytest

import tensorsession as ts
from support.access import TOKENS, Authority, write_token_file
from support.shards import name_on
from tensorsession_server.listeners.authentication import shard_token


def test_a_call_keeps_its_tenant_from_shard_to_shard(start_shards, tmp_path):
    cluster = start_shards("--token-file", write_token_file(tmp_path), "--anonymous-tenant", "guest", count=2)
    name = name_on(1, 2)
    for tenant, token in {**TOKENS, "guest": ""}.items():
        with ts.connect(cluster.target, token=token, transport="unary") as session:
            session.staging_map(shared_name=name).put(1, tenant.encode())
    for tenant, token in {**TOKENS, "guest": ""}.items():
        with ts.connect(cluster.target, token=token) as session:
            assert [each.size for each in session.stats().maps] == [1]
            assert session.staging_map(shared_name=name).pop()[1] == tenant.encode()
    for forged in (shard_token("another secret", "ada"), shard_token("", "ada"), "shard:616461:", "shard:zz"):
        with pytest.raises(ts.errors.Unauthenticated):
            ts.connect(cluster.servers[1].target, token=forged)


def test_shards_use_mutual_tls_between_them(start_shards, tmp_path, transport):
    authority = Authority(tmp_path)
    flags = *authority.server_flags("localhost"), "--tls-client-ca", authority.path, "--no-local-lane"
    cluster = start_shards(*flags, count=2, tls_ca=str(authority.path), tls_server_name="localhost")
    target = cluster.target.replace("127.0.0.1", "localhost")  # the others are listed by a number that is in no name
    ada, bob = (ts.connect(target, tls=authority.client(name), transport=transport) for name in ("ada", "bob"))
    with ada, bob:
        ada.staging_map(shared_name=name_on(1, 2)).put(1, 2)
        assert [each.staging_map(shared_name=name_on(1, 2)).size() for each in (ada, bob)] == [1, 0]
