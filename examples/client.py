#!/usr/bin/env python3
"""Streams a chat answer from `gorgon serve`. Needs `pip install ./python`.

examples/client.py 127.0.0.1:50051 "Why is the sky blue?"
"""

import sys

from gorgon import Client, GorgonError, SamplingParams


def main(address: str, question: str) -> None:
    params = SamplingParams(max_tokens=128, temperature=0.8, top_p=0.95)
    with Client(address) as client:
        for update in client.stream([{"role": "user", "content": question}], params):
            for choice in update.outputs:
                print(choice.text, end="", flush=True)
            if usage := update.usage:
                print(flush=True)
                print(f"{usage.completion_tokens} tokens in {usage.steps} steps", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} HOST:PORT QUESTION")
    try:
        main(sys.argv[1], sys.argv[2])
    except (GorgonError, ValueError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
