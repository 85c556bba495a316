"""How `serve` ends on a signal."""

import os
import signal

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from coordinator.api.cases import BULKY, ENDLESS, PROMPT, SEEDED
from harness import clients
from harness.clients import connect, fetch, pb, post_bytes, read_to_end, request, token_ids
from harness.program import wait_until


@pytest.mark.parametrize(("stop", "choice"), [(signal.SIGUSR1, []), (signal.SIGTERM, ["--drain-on-sigterm"])])
def test_a_drain_finishes_open_requests_and_refuses_new_ones(gorgon, tiny_flags, stop, choice):
    flags = [*tiny_flags, *choice, "--http", "127.0.0.1:0", "--max-batch-size", 2]
    with gorgon.serve(*flags, ranks=2) as server, clients.channel(server.grpc) as channel:
        own = clients.pb_grpc.GorgonStub(channel)
        # The blocker keeps the others queued, and the server draining, until the test lets go.
        blocker = own.GenerateStream(request(**ENDLESS, priority=-1))
        next(blocker)
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        queued = own.GenerateStream(request(**SEEDED))
        with connect(server.http) as client:
            client.sendall(post_bytes({"prompt": PROMPT, "stream": True, **SEEDED}))
            wait_until(
                lambda: own.GetInfo(pb.GetInfoRequest()).load.waiting_requests >= 2, "both to be queued"
            )
            os.kill(server.rank_pid(1), stop)
            server.wait_until(lambda: fetch(server.http, "/health").status == 503, "it was draining")

            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            assert health.status == next(watch).status == health.NOT_SERVING
            assert fetch(server.http, "/v1/completions", {"prompt": "a"}).status == 503
            assert own.Generate.future(request()).exception().code() == grpc.StatusCode.UNAVAILABLE

            blocker.cancel()
            assert len(token_ids(queued)) == SEEDED["max_tokens"]
            assert b"data: [DONE]" in read_to_end(client)
        assert server.wait() == 0


def test_sigterm_fails_open_calls_and_waits_for_no_stalled_client(gorgon, tiny_flags):
    with (
        gorgon.serve(*tiny_flags) as server,
        clients.channel(server.grpc) as channel,
        clients.channel(server.grpc, clients.SMALL_WINDOW) as narrow,
    ):
        own = clients.pb_grpc.GorgonStub(channel)
        stalled = clients.pb_grpc.GorgonStub(narrow).GenerateStream(request(**BULKY))
        for _ in range(3):
            next(stalled)
        waiting = own.Generate.future(request(**ENDLESS))
        wait_until(lambda: own.GetInfo(pb.GetInfoRequest()).load.open_calls == 2, "both calls to be open")
        server.process.terminate()
        assert waiting.exception().code() == grpc.StatusCode.UNAVAILABLE
        assert server.wait() == 0
        with pytest.raises(grpc.RpcError):
            list(stalled)
