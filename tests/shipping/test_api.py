"""The service's key and limits, with no Ray behind them."""

import asyncio
import io
import struct
import zlib
from contextlib import asynccontextmanager

import httpx2
import pytest
from PIL import Image

from bfdet_ray.cli import main
from bfdet_ray.defaults import DETECTOR_KEY_VARIABLE
from bfdet_ray.llm.listening import digest
from bfdet_ray.shipping import api
from bfdet_ray.shipping.questions import Detection

CARD = {"kind": "owl", "known": ["person"], "learned": ["cat"]}


def png(width=8, height=8):
    """Eight pixels square, whatever size its header claims."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


async def echo(body, question):
    found = [Detection(name, question.min_score, (0, 0, 1, 1)) for name in question.names]
    return api.Answer(width=8, height=8, detections=found, batch_size=1)


@asynccontextmanager
async def serving(detect=echo, key=None, max_requests=2):
    app = api.build_api(CARD, detect, key and digest(key), max_requests)
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://service") as client:
        yield client


def ask(path, method="POST", key=None, **request):
    async def once():
        async with serving(key=key) as client:
            return await client.request(method, path, **request)

    return asyncio.run(once())


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("", ["person", "cat"]),
        ("classes=mug", ["mug"]),
        ("classes=%EF%BB%BFmug,+cafe%CC%81++table+,Mug%0D%0A", ["mug", "café table"]),
        ("classes=mug,cat&classes=%3Cscript%3E", ["mug", "cat", "<script>"]),
    ],
)
def test_each_request_has_its_own_names(query, names):
    assert [each["name"] for each in ask(f"/detect?{query}", content=png()).json()["detections"]] == names


@pytest.mark.parametrize(
    ("query", "body", "status", "named"),
    [
        ("classes=", png(), 422, "empty"),
        ("classes=caf%E9", png(), 422, "UTF-8"),
        ("classes=" + "x" * 201, png(), 422, "200 characters"),
        ("classes=" + ",".join(map(str, range(257))), png(), 422, "limit of 256"),
        ("min_score=nan", png(), 422, "0 to 1"),
        ("min_score=high", png(), 422, "min_score"),
        ("url=photo.jpg", b"", 422, "url"),
        ("", b"", 415, "not an image"),
        ("", __file__.encode(), 415, "own bytes"),
        ("", b'{"url": "photo.jpg"}', 415, "own bytes"),
        ("", png(6000, 5000), 413, "25,000,000 pixels"),
        ("", png(100_000, 100_000), 413, "25,000,000 pixels"),
    ],
    ids=range(12),
)
def test_a_bad_request_is_refused_with_its_cause(query, body, status, named):
    reply = ask(f"/detect?{query}", content=body)
    assert reply.status_code == status and named in reply.json()["detail"]


@pytest.mark.parametrize(("size", "status"), [((8160, 6144), 200), ((9000, 6000), 413)])
def test_a_phones_largest_jpeg_is_within_the_limit(size, status):
    Image.new("L", size).save(file := io.BytesIO(), "JPEG")
    assert ask("/detect", content=file.getvalue()).status_code == status


@pytest.mark.parametrize(("headers", "read"), [({"content-length": str(2**40)}, 0), ({}, 26)])
def test_a_huge_body_is_not_read_to_its_end(headers, read):
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield bytes(2**20)

    assert ask("/detect", content=endless(), headers=headers).status_code == 413 and len(sent) == read


def test_a_body_that_stalls_gives_up_its_place(monkeypatch):
    async def stalled():
        yield b"x"
        await asyncio.Event().wait()

    monkeypatch.setattr(api, "UPLOAD_SECONDS", 0.01)
    assert ask("/detect", content=stalled()).status_code == 408


@pytest.mark.parametrize(("max_requests", "held"), [(2, api.MAX_HELD_BYTES), (64, 2 * len(png()))])
def test_a_full_queue_refuses_and_then_has_room_again(max_requests, held, monkeypatch):
    async def crowd():
        arrived, release = asyncio.Barrier(3), asyncio.Event()

        async def slow(body, question):
            if not release.is_set():
                await arrived.wait()
                await release.wait()
            return await echo(body, question)

        async with serving(slow, max_requests=max_requests) as client:
            waiting = asyncio.gather(*(client.post("/detect", content=png()) for _ in range(2)))
            await arrived.wait()
            refused = await client.post("/detect", content=png())
            release.set()
            return refused, [*await waiting, await client.post("/detect", content=png())]

    monkeypatch.setattr(api, "MAX_HELD_BYTES", held)
    refused, answered = asyncio.run(crowd())
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    assert [each.status_code for each in answered] == [200] * 3


@pytest.mark.parametrize(("given", "status"), [("Bearer secret", 200), ("Bearer other", 401), ("", 401)])
def test_the_key_guards_every_route_but_the_docs(given, status):
    options = {"key": "secret", "headers": {"Authorization": given}}
    assert ask("/detect", content=png(), **options).status_code == ask("/model", "GET", **options).status_code == status
    assert ask("/docs", "GET", **options).status_code == 200


def test_the_openapi_page_describes_the_request_and_the_answer():
    page = ask("/openapi.json", "GET").json()
    detect = page["paths"]["/detect"]["post"]
    assert [each["name"] for each in detect["parameters"]] == ["classes", "min_score"]
    assert "image/*" in detect["requestBody"]["content"] and {"200", "413", "429"} < set(detect["responses"])
    assert set(page["components"]["schemas"]["Detection"]["required"]) == {"name", "score", "box"}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("{model} --host 0.0.0.0", f"needs a key of 16 characters or more in {DETECTOR_KEY_VARIABLE}"),
        ("{model} --port 0", "not a port"),
        ("{model} --replicas 0", "1 or more"),
        ("nowhere", "does not exist"),
        ("", "needs a MODEL"),
        ("--stop", "needs a running cluster"),
    ],
)
def test_a_bad_service_is_one_line_before_any_cluster(arguments, named, model, monkeypatch, capsys):
    monkeypatch.setenv(DETECTOR_KEY_VARIABLE, "short")
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr("bfdet_ray.shipping.serving.connect", None)
    assert main(["serve", "detector", *arguments.format(model=model).split()]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert named in line
