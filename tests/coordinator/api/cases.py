"""Requests that several tests share."""

MODEL = 'tiny "model"\\ü/1'  # It must survive JSON, URLs and metric labels.
PROMPT = "1, 2, 3,"
CHAT = [{"role": "user", "content": "Hi"}]
SEEDED = {"max_tokens": 24, "temperature": 0.8, "top_p": 0.95, "seed": 42, "ignore_eos": True}
# Two million tokens: it is still running whenever a test looks.
ENDLESS = {"max_tokens": 2000, "n": 1024, "ignore_eos": True}
# Tens of megabytes of output, more than sockets hold.
BULKY = {"max_tokens": 2000, "n": 64, "logprobs": 64, "ignore_eos": True}
