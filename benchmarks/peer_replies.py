"""Collects llama-server's calls for a list of cases. Replies are stored, so a second run costs nothing."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import httpx2

from benchmarks.peers import start_llama_cpp

MAX_TOKENS = 320
TEXT_ANSWER_TOKENS = 12


def collect_peer_calls(cases, settings, precision, path):
    """Return the calls, as (name, arguments), for each case."""
    path.touch()
    calls_by_id = dict(map(json.loads, path.read_text().splitlines()))
    if pending_cases := [case for case in cases if case.id not in calls_by_id]:
        with (
            closing(start_llama_cpp(settings, [precision])) as peer,
            ThreadPoolExecutor(settings.concurrency) as pool,
            path.open("a") as file,
        ):
            for case, calls in zip(
                pending_cases, pool.map(partial(_request_calls, peer), pending_cases), strict=True
            ):
                calls_by_id[case.id] = calls
                print(json.dumps([case.id, calls]), file=file, flush=True)
    return [calls_by_id[case.id] for case in cases]


def _request_calls(peer, case):
    """Return no calls if the server fails, which scores as a refusal."""
    with suppress(httpx2.HTTPStatusError):
        if not case.wants_call:  # Do not wait for the rest of a text answer.
            text = peer.send_request(case.messages, case.tools, None, TEXT_ANSWER_TOKENS).text
            if text.strip() and not set(text) & set("<{["):
                return []
    with suppress(httpx2.HTTPStatusError):
        return peer.send_request(case.messages, case.tools, None, MAX_TOKENS).calls
    return []
