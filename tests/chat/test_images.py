"""Decoding, limits and the guard on remote images. The resolver and the transport are fakes."""

import asyncio
import base64
import io

import httpx
import pytest
from PIL import Image

from paceline.config.settings import Limits
from paceline.server.chat.images import ImageLoader
from paceline.server.errors import ApiError

PUBLIC = "93.184.216.34"


def encoded(form="PNG", size=(8, 8)):
    file = io.BytesIO()
    Image.new("RGB", size).save(file, form)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


class Web:
    def __init__(self, hosts=None, pages=None):
        self.hosts, self.pages = {"pics.test": [PUBLIC]} | (hosts or {}), pages or {}
        self.requests = []

    async def _resolve(self, host):
        if host not in self.hosts:
            raise OSError("no such host")
        return self.hosts[host]

    def _answer(self, request):
        self.requests.append(request)
        page = self.pages.get(request.url.path)
        if isinstance(page, str):
            return httpx.Response(302, headers={"location": page})
        return httpx.Response(200, stream=httpx.ByteStream(page)) if page else httpx.Response(404)

    def load(self, url, *, allow=True):
        limits = Limits(image_bytes=2000, image_pixels=10_000)
        transport = httpx.MockTransport(self._answer)
        loader = ImageLoader(limits, allow_remote=allow, resolve=self._resolve, transport=transport)
        return asyncio.run(loader.load(url))


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_data_urls_are_decoded_however_they_are_wrapped(form):
    data = encoded(form)
    for payload in (
        base64.b64encode(data),
        base64.encodebytes(data),
        base64.urlsafe_b64encode(data).rstrip(b"="),
    ):
        assert Web().load(f"data:;base64,{payload.decode()}") == data


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("data:image/png;base64,@@@", "base64"),
        (data_url(b"not an image"), "damaged"),
        (data_url(encoded("TIFF")), "none of PNG"),
        (data_url(encoded(size=(200, 200))), "200x200"),
        (data_url(encoded("BMP", (50, 50))), "image_bytes"),
        ("file:///picture.png", "data URL"),
        ("picture.png", "data URL"),
        ("https://pics.test/a.png", "allow_remote_images"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_refused_by_default(url, words):
    web = Web()
    with pytest.raises(ApiError, match=words):
        web.load(url, allow=False)
    assert not web.requests


def test_a_remote_image_comes_from_the_address_that_was_checked():
    web = Web(pages={"/old": "/a.png", "/a.png": encoded()})
    assert web.load("https://pics.test/old") == encoded()
    sent = {(r.url.host, r.headers["host"], r.extensions["sni_hostname"]) for r in web.requests}
    assert sent == {(PUBLIC, "pics.test", "pics.test")}


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "10.0.0.1", "172.16.0.1", "192.168.1.1", "169.254.0.1", "100.64.0.1", "0.0.0.0"),
        *("224.0.0.1", "::1", "fd00::1", "fe80::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
    ],
)
def test_a_private_address_is_never_reached_even_by_a_redirect(address):
    web = Web({"inner.test": [PUBLIC, address]}, {"/hop": "http://inner.test/a.png", "/a.png": encoded()})
    for url in ("http://inner.test/a.png", "http://pics.test/hop"):
        with pytest.raises(ApiError, match="not public"):
            web.load(url)
    assert [request.url.path for request in web.requests] == ["/hop"]


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("http://pics.test/loop", "redirects"),
        ("http://pics.test/file", "http or https"),
        ("http://pics.test/big", "image_bytes"),
        ("http://pics.test/absent", "404"),
        ("http://absent.test/", "no such host"),
        ("http://[", "could not be fetched"),
    ],
)
def test_a_failed_fetch_says_why(url, words):
    with pytest.raises(ApiError, match=words):
        Web(pages={"/loop": "/loop", "/file": "file:///picture.png", "/big": b"x" * 3000}).load(url)
