"""OpenAI batch files, which are also the shortest way to a job's tokens."""

import json


def request_line(custom_id, prompt="1, 2, 3,", **fields):
    body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True, **fields}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body})


def write_requests(path, count, **fields):
    """Returns their ids."""
    ids = [f"request-{number}" for number in range(count)]
    lines = (request_line(name, **{"prompt": f"{number},", **fields}) for number, name in enumerate(ids))
    path.write_text("\n".join(lines) + "\n")
    return ids


def read_records(path):
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def tokens_by_id(path):
    """Of a file of results alone, in which no id may be there twice."""
    records = read_records(path)
    assert [record["error"] for record in records] == [None] * len(records)
    tokens = {
        record["custom_id"]: record["response"]["body"]["choices"][0]["token_ids"] for record in records
    }
    assert len(tokens) == len(records), "an id is there twice"
    return tokens


def size_of(path):
    return path.stat().st_size if path.exists() else 0
