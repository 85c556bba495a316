"""Tokens, TLS, and what `serve` refuses to listen on."""

import socket
import ssl
import subprocess

import grpc
import openai
import pytest
import tritonclient.grpc as triton
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import clients
from harness.clients import pb, request

TOKEN = "open-sesame"


def make_certificate(folder):
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += [
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-out",
        certificate,
        "-keyout",
        key,
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="module")
def guarded(gorgon, tiny_flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    certificate, key = make_certificate(folder)
    (folder / "token").write_text(TOKEN + "\n")
    flags = ["--token-file", folder / "token", "--tls-cert", certificate, "--tls-key", key]
    with gorgon.serve(*tiny_flags, *flags, "--http", "127.0.0.1:0", "--served-model-name", "m") as server:
        server.certificate, server.key = certificate, key
        yield server


@pytest.fixture
def secure_channel(guarded):
    credentials = grpc.ssl_channel_credentials(guarded.certificate.read_bytes())
    with grpc.secure_channel(guarded.grpc, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer"])
def test_every_grpc_method_but_the_probes_needs_the_token(secure_channel, header):
    gorgon = pb.DESCRIPTOR.services_by_name["Gorgon"]
    paths = [f"/{gorgon.full_name}/{method.name}" for method in gorgon.methods]
    kserve = [
        "ModelReady",
        "ServerMetadata",
        "ModelMetadata",
        "ModelConfig",
        "ModelInfer",
        "ModelStreamInfer",
    ]
    paths += [f"/inference.GRPCInferenceService/{name}" for name in kserve]
    for path in paths:
        with pytest.raises(grpc.RpcError) as caught:
            list(secure_channel.unary_stream(path)(b"", metadata=header and [("authorization", header)]))
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, path


def test_grpc_clients_with_the_token_get_through(guarded, secure_channel):
    header = {"authorization": f"bearer {TOKEN}"}
    stub = clients.pb_grpc.GorgonStub(secure_channel)
    assert stub.Generate(request(max_tokens=1), metadata=list(header.items())).usage.completion_tokens == 1
    health = health_pb2_grpc.HealthStub(secure_channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    with triton.InferenceServerClient(
        guarded.grpc, ssl=True, root_certificates=guarded.certificate
    ) as client:
        assert client.is_server_ready() and client.is_model_ready("m", headers=header)


def test_http_needs_the_token_except_for_health(guarded):
    transport = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=guarded.certificate))
    base = f"https://{guarded.http}"
    with openai.OpenAI(base_url=f"{base}/v1", api_key=TOKEN, http_client=transport) as sdk:
        chunks = list(sdk.completions.create(model="m", prompt="a", max_tokens=2, stream=True))
        assert chunks[-1].choices[0].finish_reason
        with pytest.raises(openai.AuthenticationError):
            sdk.with_options(api_key="wrong").completions.create(model="m", prompt="a")
        statuses = [transport.get(base + path).status_code for path in ("/health", "/metrics", "/v1/models")]
        assert statuses == [200, 401, 401]
    assert TOKEN not in guarded.stderr


def test_tls_listeners_take_no_plain_calls(guarded):
    with pytest.raises(ConnectionError):
        clients.fetch(guarded.http, "/health")
    with clients.channel(guarded.grpc) as channel, pytest.raises(grpc.RpcError) as caught:
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


def test_generate_sends_the_token_from_the_environment(gorgon, guarded):
    flags = [
        "generate",
        "--server",
        guarded.grpc,
        "--tls-ca",
        guarded.certificate,
        "--prompt",
        "a",
        "--max-tokens",
        1,
    ]
    assert gorgon.json(*flags, env={"GORGON_TOKEN": TOKEN})["results"][0]["usage"]["completion_tokens"] == 1
    assert "token is missing or wrong" in gorgon.run(*flags, expect=2).stderr


def refused(gorgon, *flags, **options):
    """These checks come before the model is looked at, so none of the runs ever listens."""
    return gorgon.run(
        "serve", "--model", "/absent", "--grpc", "127.0.0.1:0", *flags, expect=2, **options
    ).stderr


@pytest.mark.parametrize("flag", ["--grpc", "--http"])
def test_listening_beyond_loopback_needs_a_token(gorgon, flag):
    assert "--allow-unauthenticated" in refused(gorgon, flag, "0.0.0.0:0")


def test_a_token_or_the_flag_passes_that_check(gorgon):
    assert "/absent" in refused(gorgon, "--grpc", "0.0.0.0:0", "--allow-unauthenticated")
    assert "/absent" in refused(gorgon, "--grpc", "0.0.0.0:0", env={"GORGON_TOKEN": TOKEN})


def test_a_port_in_use_is_an_error(gorgon, guarded):
    assert f"--http: cannot listen on {guarded.http}" in refused(gorgon, "--http", guarded.http)
    assert refused(gorgon, "--grpc", guarded.grpc, ranks=2).count("Address already in use") == 1


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_two_listeners_cannot_share_a_port(gorgon, host):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = ["--grpc", f"{host}:{port}", "--http", port]
    assert "need different ports" in refused(gorgon, *flags, env={"GORGON_TOKEN": TOKEN})


def test_bad_addresses_and_files(gorgon, guarded, tmp_path):
    _, other_key = make_certificate(tmp_path)
    (tmp_path / "empty").write_text("\n")
    for flags, words in [
        (["--grpc", "127.0.0.1:70000"], "HOST:PORT"),
        (["--token-file", tmp_path / "empty"], "is empty"),
        (["--tls-cert", guarded.certificate], "together"),
        (["--tls-cert", guarded.key, "--tls-key", guarded.key], "no PEM certificate"),
        (["--tls-cert", guarded.certificate, "--tls-key", other_key], "is not the key"),
        (["--ready-file", tmp_path / "absent/ready.json"], "--ready-file"),
        (["--ready-file", tmp_path / ("x" * 300)], "--ready-file: cannot write"),
    ]:
        assert words in refused(gorgon, *flags)
