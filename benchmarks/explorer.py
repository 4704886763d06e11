"""The explorer's answer times over HTTP, and whether concurrent clients agree with a lone one."""

import argparse
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import numpy as np

_PROMPTS = ("The Nile flows", "Mozart composed his", "In 1914 the", "The cell divides when")
_CLIENTS = 20
_CARDS = 100


def measure(client: httpx.Client) -> dict[str, Any]:
    """No request is made twice. As in the page, a card's nearest contexts are asked for apart."""
    size = client.get("/api/run").json()["prototypes"]
    busiest = [one["id"] for one in client.get("/api/prototypes").json()[:10]]
    cards = dict.fromkeys([*busiest, *np.linspace(0, size - 1, _CARDS).astype(int).tolist()])
    requests: list[tuple[str, Any]] = [
        (f"/api/prototypes/{one}{query}", None) for query in ("?contexts=0", "") for one in cards
    ]
    for prompt in _PROMPTS:
        lines = client.post("/api/generate", json={"prompt": prompt}).text.splitlines()
        head, *tokens = map(json.loads, lines)
        text = {"context": head["context"], "tokens": [token["id"] for token in tokens]}
        requests += [("/api/trace", text | {"span": [n, n + 1]}) for n in range(len(tokens))]

    def send(request: tuple[str, Any]) -> bytes:
        path, body = request
        return client.request("POST" if body else "GET", path, json=body).raise_for_status().content

    alone: list[bytes] = []
    times: dict[str, list[float]] = {"card": [], "nearest_contexts": [], "token": []}
    for request in requests:
        started = time.perf_counter()
        alone.append(send(request))
        kind = "token" if request[1] else "card" if "?" in request[0] else "nearest_contexts"
        times[kind].append(1000 * (time.perf_counter() - started))
    with ThreadPoolExecutor(_CLIENTS) as pool:
        same = sum(
            ours == theirs for ours, theirs in zip(pool.map(send, requests), alone, strict=True)
        )
    milliseconds = {
        name: dict(
            zip(("median", "95%", "most"), np.quantile(some, [0.5, 0.95, 1]).round(), strict=True)
        )
        for name, some in times.items()
    }
    return milliseconds | {"requests": len(requests), "same_with_20_clients": same}


def _address(messages: Iterable[str]) -> str:
    before = []
    for line in messages:
        if found := re.search(r"http://\S+", line):
            return found[0]
        before.append(line)
    raise SystemExit(f"The explorer did not start:\n{''.join(before)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run with an index")
    command = [
        sys.executable,
        "-m",
        "prism_scripts.explore",
        parser.parse_args().run,
        "--port",
        "0",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            with httpx.Client(
                base_url=_address(server.stderr), timeout=600, trust_env=False
            ) as client:
                print(json.dumps(measure(client), indent=1))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
