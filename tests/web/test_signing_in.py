import httpx2
import pytest

from modelyard import Client, ModelyardError
from modelyard.server.web.pages import BEHIND_SIGN_IN
from tests.support.servers import KEY


def browser(yard):
    return httpx2.Client(base_url=yard.url, headers={"Origin": yard.url})


def test_a_link_signs_in_once_and_signing_out_ends_the_session(yard):
    link, first, second = yard.run("keys", "link").stdout.strip(), browser(yard), browser(yard)

    cookie = first.get(link).headers["set-cookie"]

    assert "HttpOnly" in cookie
    assert "SameSite=lax" in cookie
    assert KEY not in cookie
    assert first.get("/api/server").json()["caller"] == "admin"
    assert second.get(link).status_code == 401
    old_cookie = {"Cookie": cookie.partition(";")[0]}
    first.post("/ui/sign-out")
    assert second.get("/api/server", headers=old_cookie).status_code == 401


def test_only_an_admin_makes_a_link_for_another_key(yard, name):
    submitter = Client(yard.url, yard.client.create_key(name, "submitter").key)

    with pytest.raises(ModelyardError, match="needs admin"):
        submitter.sign_in_link("admin")
    (http := browser(yard)).get(yard.client.sign_in_link(name).url)
    assert http.get("/api/server").json()["caller"] == name


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": ""},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_a_cross_site_request_cannot_use_the_cookie(headers, yard):
    http = browser(yard)
    assert http.post("/ui/sign-in", data={"key": KEY}, headers=headers).status_code == 403
    http.post("/ui/sign-in", data={"key": KEY})

    assert http.post("/api/gc?dry_run=true", headers=headers).status_code == 403
    assert http.post("/api/gc?dry_run=true").status_code == 200


@pytest.mark.parametrize("next_url", ["//127.0.0.1:1/ui/", "http://127.0.0.1:1/ui/", "/\\x"])
def test_signing_in_never_redirects_to_another_site(next_url, yard):
    response = browser(yard).post("/ui/sign-in", data={"key": KEY, "next": next_url})

    assert response.headers["location"] == "/"


def test_every_page_requires_a_key_with_a_sufficient_role(yard, tiny, name):
    (release,) = yard.client.variants(tiny(), name, 1)
    callers = {
        role: browser(yard) for role in ("nobody", "worker", "voter", "inference", "submitter")
    }
    for role in list(callers)[1:]:
        callers[role].post(
            "/ui/sign-in", data={"key": yard.client.create_key(f"{name}-{role}", role).key}
        )
    allowed = {
        "worker": (),
        "voter": "/ui/vote",
        "inference": ("/ui/vote", "/ui/playground", "/ui/batches"),
    }

    for route in (route for module in BEHIND_SIGN_IN for route in module.router.routes):
        (method,) = route.methods
        path = route.path.format(
            name=name, model=name, ref=release, action="teardown", id=1, number=1
        )
        responses = {role: http.request(method, path) for role, http in callers.items()}
        assert responses["nobody"].headers["location"].startswith("/ui/sign-in")
        for role, prefixes in allowed.items():
            assert (responses[role].status_code != 403) == path.startswith(prefixes), path
        is_for_admins = method == "POST" and not path.startswith(("/ui/new", "/ui/batches"))
        assert responses["submitter"].status_code < 500
        assert (responses["submitter"].status_code == 403) == is_for_admins, path
