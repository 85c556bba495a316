#!/usr/bin/env python3
"""Streams a chat answer from `gorgon serve`. Needs `pip install grpcio grpcio-tools`.

examples/client.py 127.0.0.1:50051 "Why is the sky blue?"
"""

import os
import sys
from pathlib import Path

import grpc


def main(address: str, question: str) -> None:
    # grpcio-tools compiles the contract as it is imported, from any folder on sys.path.
    sys.path.append(str(Path(__file__).resolve().parents[1] / "proto"))
    messages, services = grpc.protos_and_services("gorgon/v1/gorgon.proto")

    request = messages.GenerateRequest(
        chat={"messages": [{"role": "user", "content": question}]},
        sampling={"max_tokens": 128, "temperature": 0.8, "top_p": 0.95},
    )
    token = os.environ.get("GORGON_TOKEN")
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address) as channel:
        for response in services.GorgonStub(channel).GenerateStream(request, metadata=metadata):
            for choice in response.choices:
                print(choice.text, end="", flush=True)
    print()
    print(f"{response.usage.completion_tokens} tokens in {response.usage.steps} steps", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} HOST:PORT QUESTION")
    try:
        main(sys.argv[1], sys.argv[2])
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
