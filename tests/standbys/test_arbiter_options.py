"""Options that no arbiter can be made of. Nothing here connects."""

import pytest

from tests.cluster import private_address
from tests.security.secrets import Authority
from tests.standbys.arbiter_driver import fails
from tests.standbys.arbiter_driver import new_driver as new_driver

ETCD = private_address()


def pod(host, port):
    return {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}


@pytest.fixture
def driver(new_driver):
    return new_driver(pod(*private_address().split(":")))


def test_a_bad_address_says_what_is_wrong(driver):
    for url, complaint in {
        "": "expected etcd://",
        ETCD: "expected etcd://",
        f"http://{ETCD}/key": "expected etcd://",
        f"etcd://{ETCD}": "no key",
        f"etcd://{ETCD}//": "no key",
        f"etcd://{ETCD}/a\nb": r"a\\x0ab.*control character",
        "etcd:///key": '"" is not HOST:PORT',
        "etcd://localhost/key": '"localhost" is not HOST:PORT',
        "etcd://localhost:0/key": "is not HOST:PORT",
        "etcd://localhost:65536/key": "is not HOST:PORT",
        f"etcd://{ETCD},/key": '"" is not HOST:PORT',
        "k8s://name": "no name",
        "k8s:///name": "not a namespace's name",
        "k8s://a.b/name": "not a namespace's name",
        f"k8s://{'n' * 64}/name": "not a namespace's name",
        "k8s://space/Name": "not a Lease's name",
        "k8s://space/../name": "not a Lease's name",
        "k8s://space/name?watch=1": "not a Lease's name",
        "k8s://space/-name": "not a Lease's name",
        f"k8s://space/{'n' * 243}": "not a Lease's name",
    }.items():
        with fails("INVALID_ARGUMENT", f"--arbiter .*{complaint}"):
            driver.open(url)


def test_no_api_server_is_guessed(new_driver):
    for env in [{}, pod("127.0.0.1", ""), pod("", "1"), pod("127.0.0.1", "x"), pod("a/b", "1")]:
        with fails("INVALID_ARGUMENT", "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT"):
            new_driver(env).open("k8s://space/name")


@pytest.mark.parametrize("url", [f"etcd://{ETCD}/key", "k8s://space/name"], ids=["etcd", "k8s"])
def test_a_bad_file_says_what_is_wrong(driver, url, tmp_path):
    authority = Authority(tmp_path)
    (cert, _), (_, other_key) = authority.issue(), authority.issue()
    for file, text in {"good": "user:hunter2", "empty": "\n", "two": "a:hunter2\nb:c"}.items():
        (tmp_path / file).write_text(text)
    good = {"arbiter_ca": authority.ca, "arbiter_credentials": tmp_path / "good"}
    driver.open(url, **good)

    for flags, complaint in [
        ({"arbiter_ca": tmp_path / "absent"}, "absent.*No such file"),
        ({"arbiter_ca": tmp_path / "good"}, "not a CA's certificate"),
        ({"arbiter_cert": cert}, "go together"),
        ({"arbiter_cert": cert, "arbiter_key": other_key}, "is not the key of"),
        ({"arbiter_credentials": "user:hunter2"}, "--arbiter-credentials: No such file"),
        ({"arbiter_credentials": tmp_path / "empty"}, "--arbiter-credentials: it is empty"),
        ({"arbiter_credentials": tmp_path / "two"}, "--arbiter-credentials: it is not one line"),
    ]:
        with fails("INVALID_ARGUMENT", complaint) as error:
            driver.open(url, **good | flags)
        assert "hunter2" not in str(error.value)


def test_a_password_in_the_wrong_form_is_not_repeated(driver, tmp_path):
    (tmp_path / "login").write_text("hunter2")
    with fails("INVALID_ARGUMENT", "USER:PASSWORD") as alone:
        driver.open(f"etcd://{ETCD}/key", arbiter_credentials=tmp_path / "login")
    with fails("INVALID_ARGUMENT", "--arbiter-credentials") as in_address:
        driver.open(f"etcd://user:hunter2@{ETCD}/key")

    assert "hunter2" not in f"{alone.value} {in_address.value}"
