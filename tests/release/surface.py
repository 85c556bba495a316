"""The names that programs are written against, read from a running build.

PYTHONPATH=tests python tests/release/surface.py > tests/release/COMMIT/surface.json
"""

import json
import re
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from harness import clients
from harness.program import BUILD_DIR, Program
from harness.tiny_model import write_model

SERVICES = ["gorgon.v1.Gorgon", "inference.GRPCInferenceService"]
ROUTES = ["GET /health", "GET /metrics", "GET /v1/models", "GET /v1/models/tiny"]
ROUTES += ["POST /v1/completions", "POST /v1/chat/completions"]


def flags(gorgon):
    for command in re.findall(r"^  (\S+(?: \S+)?)  ", gorgon.run("--help").stdout, re.MULTILINE):
        text = gorgon.run(*command.split(), "--help").stdout
        for flag, choices in re.findall(
            r"^  (--[\w-]+)(?: ([a-z0-9]+(?:\|[a-z0-9]+)+))?", text, re.MULTILINE
        ):
            yield f"{command} {flag}"
            yield from (f"{command} {flag} {choice}" for choice in choices.split("|") if choice)


def members(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type)
            yield f"{name}.{field.name} = {field.number}, {field.Label.Name(field.label)} {kind}"
        yield from members(name, message.nested_type, message.enum_type)


def proto(address):
    with clients.channel(address) as channel:
        requests = (ServerReflectionRequest(file_containing_symbol=service) for service in SERVICES)
        for response in ServerReflectionStub(channel).ServerReflectionInfo(requests):
            file = FileDescriptorProto.FromString(response.file_descriptor_response.file_descriptor_proto[0])
            yield from members(file.package, file.message_type, file.enum_type)
            for service in file.service:
                for call in service.method:
                    streams = f"streams {call.client_streaming} {call.server_streaming}"
                    yield f"{service.name}/{call.name}({call.input_type}) {call.output_type}, {streams}"


def routes(address):
    for route in ROUTES:
        method, path = route.split()
        prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in path else {"prompt": "Hi"}
        if (
            clients.fetch(address, path, {**prompt, "max_tokens": 4} if method == "POST" else None).status
            == 200
        ):
            yield route


def metrics(address):
    for sample in clients.Metrics(address).samples:
        yield sample.name
        yield from (f"{sample.name} {label}" for label in sample.labels)


def surface(gorgon, model):
    engine = ["--model", model, "--heads", model / "heads", "--device", "cpu", "--kv-cache-tokens", 4096]
    with gorgon.serve(*engine, "--http", "127.0.0.1:0", "--served-model-name", "tiny") as server:
        parts = {"flags": flags(gorgon), "proto": proto(server.grpc), "routes": routes(server.http)}
        return {
            kind: sorted(set(names)) for kind, names in {**parts, "metrics": metrics(server.http)}.items()
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(
            json.dumps(surface(Program(BUILD_DIR / "gorgon"), write_model(Path(folder, "model"))), indent=0)
        )
