"""What server/arbiter/arbiter.h promises, against a real etcd and a real Kubernetes API server."""

import contextlib
import json
import re
import shutil

import pytest

from tests import arbiters
from tests.cluster import private_address
from tests.python.waiting import eventually, in_background
from tests.security.secrets import Authority
from tests.standbys.arbiter_driver import NO_RECORD, Failure, fails, once_available
from tests.standbys.arbiter_driver import new_driver as new_driver
from tests.standbys.copies import Copies, Copy
from tests.standbys.trio import Trio

pytestmark = pytest.mark.slow

PASSWORD = "pass: wörd with spaces"
ANNOTATION = "stepwell/record"


@pytest.fixture(scope="module")
def plain_etcd(tmp_path_factory):
    with arbiters.etcd(tmp_path_factory.mktemp("plain")) as running:
        yield running


@pytest.fixture(scope="module")
def secure_etcd(tmp_path_factory):
    """It wants TLS, a certificate and a password, which is good for the keys of `name`."""
    folder = tmp_path_factory.mktemp("secure")
    with arbiters.etcd(folder, tls=True) as running:
        running.add_user("trainer", PASSWORD, prefix="model-")
        running.require_passwords()
        running.flags["arbiter_credentials"] = secret(folder, f"trainer:{PASSWORD}\r\n")
        yield running


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with arbiters.kubernetes(tmp_path_factory.mktemp("kubernetes")) as running:
        yield running


@pytest.fixture(params=["plain_etcd", "secure_etcd", "kubernetes"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["secure_etcd", "kubernetes"])
def secure_store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def connect(new_driver, name):
    """Opens this test's own key or name in a store. The options replace its usual flags."""

    def open_arbiter(store, url=None, **options):
        return new_driver(store.env).open(url or store.url(name), **store.flags | options)

    return open_arbiter


def secret(folder, text):
    (folder / "secret").write_bytes(text.encode())
    return folder / "secret"


def write(arbiter, text):
    """Makes `text` the record, however many swaps go unanswered."""

    def is_written():
        with contextlib.suppress(Failure):
            arbiter.swap(arbiter.read().version, text)
            return True

    eventually(is_written)


class TestEveryArbiter:
    def test_a_swap_is_seen_by_another_reader(self, store, connect):
        writer, reader = connect(store), connect(store)
        assert reader.read() == NO_RECORD

        for text in ['{"term": 1}', 'é \U0001f600 "\\ </a>\n\t\0', "", "x" * 100_000]:
            writer.swap(writer.read().version, text)
            assert reader.read().text == text
            assert reader.read() == writer.read() != NO_RECORD

    def test_each_swap_gives_a_new_version_even_for_the_same_text(self, store, connect):
        arbiter, versions = connect(store), [""]
        for text in "aaaba":
            arbiter.swap(versions[-1], text)
            versions.append(arbiter.read().version)

        assert len(set(versions)) == 6

    def test_a_swap_of_another_version_changes_nothing(self, store, connect):
        arbiter = connect(store)
        with fails("ABORTED"):
            arbiter.swap("1", "there is no record yet")
        assert arbiter.read() == NO_RECORD
        arbiter.swap("", "first")
        old = arbiter.read().version
        arbiter.swap(old, "second")
        current = arbiter.read()

        for version in ["", old, current.version + "0", "nonsense"]:
            with fails("ABORTED", re.escape(arbiter.describe())):
                arbiter.swap(version, "third")

        assert arbiter.read() == current

    def test_shards_and_names_have_records_of_their_own(self, store, connect, name):
        arbiter = connect(store)
        shards = [0, 1, 10, 2**32 - 1]
        for shard in shards:
            arbiter.swap("", f"shard {shard}", shard)

        assert [arbiter.read(shard).text for shard in shards] == [f"shard {s}" for s in shards]
        assert connect(store, store.url(f"{name}x")).read() == NO_RECORD
        assert connect(store, store.url(f"{name}/")).read() == arbiter.read()

    @pytest.mark.parametrize("texts", [list("abcdefgh"), ["same"] * 8], ids=["distinct", "alike"])
    def test_one_of_the_swaps_of_a_version_wins(self, store, connect, texts):
        left, right = connect(store), connect(store)
        for _ in range(5):
            version = left.read().version
            others = in_background(right.race, version, texts[4:])
            codes = left.race(version, texts[:4]) + others.result()

            assert sorted(codes) == ["ABORTED"] * 7 + ["OK"]
            assert right.read().text == texts[codes.index("OK")]

    def test_a_paused_store_is_unavailable_until_it_resumes(self, store, connect):
        hasty, patient = connect(store, patience=0.5), connect(store)
        patient.swap("", "before")
        before = once_available(hasty.read)

        store.pause()
        try:
            with fails("UNAVAILABLE", re.escape(hasty.describe())):
                hasty.swap(before.version, "perhaps")
            with fails("UNAVAILABLE", re.escape(hasty.describe())):
                hasty.read()
        finally:
            store.resume()

        assert once_available(hasty.read).text in ("before", "perhaps")

    def test_the_record_and_the_connection_outlast_a_restart(self, store, connect):
        arbiter = connect(store)
        arbiter.swap("", "before")
        before = arbiter.read()

        store.kill()
        try:
            with fails("UNAVAILABLE", re.escape(store.address)):
                arbiter.read()
        finally:
            store.restart()  # etcd forgets its tokens.

        assert once_available(arbiter.read) == before
        arbiter.swap(before.version, "after")

    def test_a_store_that_the_ca_did_not_sign_is_not_used(self, secure_store, connect, tmp_path):
        ca = Authority(tmp_path).ca
        arbiter = connect(secure_store, arbiter_ca=ca)

        # gRPC reports a handshake that fails as it does any connection that fails.
        with fails("(PERMISSION_DENIED|UNAVAILABLE)", "(certificate|--arbiter-ca)"):
            arbiter.swap("", "text")
        assert connect(secure_store).read() == NO_RECORD

        shutil.copy(secure_store.flags["arbiter_ca"], ca)
        assert once_available(arbiter.read) == NO_RECORD

    def test_wrong_credentials_are_refused_until_mended(self, secure_store, connect, tmp_path):
        file = secret(tmp_path, "trainer:hunter2")
        arbiter = connect(secure_store, arbiter_credentials=file)

        for call in (arbiter.read, lambda: arbiter.swap("", "text")):
            with fails("(INVALID_ARGUMENT|UNAUTHENTICATED)", "(password|Unauthorized)") as error:
                call()
            assert "hunter2" not in str(error.value)

        shutil.copy(secure_store.flags["arbiter_credentials"], file)
        assert arbiter.read() == NO_RECORD

    def test_a_place_that_the_user_may_not_use_is_named(self, secure_store, connect):
        url = secure_store.url("theirs").replace(arbiters.Kubernetes.NAMESPACE, "default")
        arbiter = connect(secure_store, url)

        for call in (arbiter.read, lambda: arbiter.swap("", "text")):
            with fails("PERMISSION_DENIED", re.escape(url)):
                call()


class TestEtcd:
    def test_the_record_is_the_value_of_a_key(self, plain_etcd, connect, name):
        arbiter = connect(plain_etcd, plain_etcd.url(f"{name}/é"))
        arbiter.swap("", "ours", shard=3)
        key = f"{name}/é/shard-3"
        assert plain_etcd.etcdctl("get", "--prefix", f"{name}/").split() == [key, "ours"]
        assert arbiter.describe(3) == plain_etcd.url(key)

        version = arbiter.read(3).version
        plain_etcd.etcdctl("del", key)
        with fails("ABORTED"):
            arbiter.swap(version, "again", shard=3)
        assert arbiter.read(3) == NO_RECORD

    def test_any_member_may_fail(self, connect, tmp_path):
        with arbiters.etcd(tmp_path, members=3) as cluster:
            arbiter = connect(cluster, patience=1)
            write(arbiter, "all up")
            for member in range(3):
                cluster.pause(member)
                assert once_available(arbiter.read).text == "all up"
                cluster.resume(member)
            for member in range(3):
                cluster.kill(member)
                assert once_available(arbiter.read).text == "all up"
                cluster.restart(member)

            cluster.kill(0, 1)
            with fails("UNAVAILABLE"):  # Alone, the last one may be behind.
                arbiter.read()

    def test_a_swap_that_was_sent_twice_cannot_say_it_failed(self, plain_etcd, connect, name):
        url = f"etcd://{private_address()},{plain_etcd.address}/{name}"
        connect(plain_etcd, url).swap("", "first")
        arbiter = connect(plain_etcd, url)

        with fails("UNAVAILABLE", "first attempt"):
            arbiter.swap("", "second")
        with fails("ABORTED"):  # It now starts with the member that answered.
            arbiter.swap("", "second")

    def test_another_kind_of_server_is_named(self, new_driver, server):
        arbiter = new_driver().open(f"etcd://{server.address}/key")

        with fails("UNIMPLEMENTED", f"{server.address} is not etcd v3"):
            arbiter.read()

    @pytest.mark.parametrize("left_out", [("cert", "key"), ("ca", "cert", "key")])
    def test_a_client_needs_its_certificate(self, secure_etcd, connect, left_out):
        arbiter = connect(secure_etcd, **{f"arbiter_{flag}": "" for flag in left_out})

        with fails("UNAVAILABLE", "--arbiter-cert"):
            arbiter.read()

    def test_a_certificate_may_name_the_user(self, secure_etcd, connect, name):
        cert, key = secure_etcd.authority.issue()
        arbiter = connect(secure_etcd, arbiter_cert=cert, arbiter_key=key, arbiter_credentials="")
        with fails("PERMISSION_DENIED"):
            arbiter.swap("", "text")

        secure_etcd.add_user(cert.stem, "unused", prefix=f"{name}/")

        arbiter.swap("", "text")

    def test_passwords_can_be_turned_on_and_changed(self, connect, name, tmp_path):
        with arbiters.etcd(tmp_path) as store:
            store.add_user("trainer", "old", prefix=name)
            file = secret(tmp_path, "trainer:old")
            arbiter = connect(store, arbiter_credentials=file)
            arbiter.swap("", "open to all")

            store.require_passwords()
            arbiter.swap(arbiter.read().version, "old password")
            with fails("INVALID_ARGUMENT", "user name is empty"):
                connect(store).read()

            store.etcdctl("user", "delete", "trainer")
            store.add_user("successor", "new", prefix=name)
            file.write_text("successor:new")
            assert arbiter.read().text == "old password"

    def test_a_password_goes_in_clear_only_if_insecure(self, plain_etcd, connect, name, tmp_path):
        # This reaches the same etcd, and is not spelled as loopback.
        host, port = plain_etcd.address.split(":")
        url = f"etcd://[::ffff:{host}]:{port}/{name}"
        file = secret(tmp_path, "trainer:password")

        with fails("INVALID_ARGUMENT", f"in clear to .*{host}.*--insecure"):
            connect(plain_etcd, url, arbiter_credentials=file)
        assert connect(plain_etcd, url, arbiter_credentials=file, insecure=True).read() == NO_RECORD


class TestKubernetes:
    def test_what_others_put_on_the_lease_stays(self, kubernetes, connect, name):
        path = f"{kubernetes.LEASES}/{name}-2"
        theirs = {"labels": {"app": "mine"}, "annotations": {"note": "keep"}}
        made = {"metadata": {"name": f"{name}-2", **theirs}, "spec": {"leaseDurationSeconds": 9}}
        version = kubernetes.call("POST", kubernetes.LEASES, made)["metadata"]["resourceVersion"]
        arbiter = connect(kubernetes)
        assert arbiter.read(2) == ("", version)

        arbiter.swap(version, "ours", shard=2, holder="copy-1:7450")

        lease = kubernetes.call("GET", path)
        assert lease["metadata"]["labels"] == {"app": "mine"}
        assert lease["metadata"]["annotations"].items() >= {("note", "keep"), (ANNOTATION, "ours")}
        assert lease["spec"] == {"holderIdentity": "copy-1:7450", "leaseDurationSeconds": 9}
        assert arbiter.describe(2) == kubernetes.url(f"{name}-2")

    def test_an_update_does_not_bring_back_a_deleted_lease(self, kubernetes, connect, name):
        path, arbiter = f"{kubernetes.LEASES}/{name}-0", connect(kubernetes)
        arbiter.swap("", "text")
        lease = kubernetes.call("GET", path)
        kubernetes.call("DELETE", path)

        with fails("ABORTED"):
            arbiter.swap(lease["metadata"]["resourceVersion"], "again")
        # What a swap relies on if the Lease goes between its two requests.
        assert kubernetes.request("PUT", path, lease)[0] == 409
        assert arbiter.read() == NO_RECORD

    def test_a_role_that_cannot_write_is_named(self, kubernetes, connect, name, tmp_path):
        token = secret(tmp_path, kubernetes.add_account(name, verbs=["get"]))
        arbiter = connect(kubernetes, arbiter_credentials=token)

        with fails("PERMISSION_DENIED", f"{name}.* cannot create"):
            arbiter.swap("", "text")

    def test_a_certificate_may_name_the_user(self, kubernetes, connect, name):
        cert, key = kubernetes.authority.issue()
        kubernetes.add_account(name, users=[cert.stem])
        arbiter = connect(kubernetes, arbiter_cert=cert, arbiter_key=key, arbiter_credentials="")

        arbiter.swap("", "text")

        assert arbiter.read().text == "text"

    def test_a_pod_needs_no_flags(self, kubernetes, new_driver, name, tmp_path):
        account = tmp_path / "secrets" / "kubernetes.io" / "serviceaccount"
        account.mkdir(parents=True)
        shutil.copy(kubernetes.flags["arbiter_ca"], account / "ca.crt")
        mount = 'mount --bind "$0" /var/run && exec "$1"'
        in_pod = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
        arbiter = new_driver(kubernetes.env, under=in_pod)
        with fails("INVALID_ARGUMENT", "serviceaccount/token: No such file"):
            arbiter.open(kubernetes.url(name))

        (account / "token").write_text(kubernetes.add_account(name))
        arbiter.open(kubernetes.url(name)).swap("", "text")
        (account / "token").write_text("expired")
        with fails("UNAUTHENTICATED"):
            arbiter.read()
        shutil.copy(kubernetes.flags["arbiter_credentials"], account / "token")
        assert arbiter.read().text == "text"

    def test_a_standby_takes_over_on_a_lease(self, kubernetes, name, tmp_path, monkeypatch):
        for variable, value in kubernetes.env.items():
            monkeypatch.setenv(variable, value)
        with Copies(tmp_path, kubernetes.url(name), **kubernetes.flags) as copies:
            trio = Trio(copies.start())
            trio.step()

            lost = trio.step(meanwhile=lambda: copies.fail_over(0, Copy.kill))
            lost.wipe()

            trio.step()
            trio.check()
            lease = kubernetes.call("GET", f"{kubernetes.LEASES}/{name}-0")
            assert lease["spec"]["holderIdentity"] == copies.primary().address != lost.address
            assert int(json.loads(lease["metadata"]["annotations"][ANNOTATION])["term"]) > 1
