import openai
import pytest

from coordinator.api.cases import MODEL, PROMPT, SEEDED
from harness import clients
from harness.program import PATIENCE


@pytest.fixture(scope="package")
def server(gorgon, tiny_flags):
    flags = ["--http", "127.0.0.1:0", "--served-model-name", MODEL]
    with gorgon.serve(*tiny_flags, *flags, ranks=2) as running:
        yield running


@pytest.fixture(scope="package")
def stub(server):
    with clients.channel(server.grpc) as channel:
        yield clients.pb_grpc.GorgonStub(channel)


@pytest.fixture(scope="package")
def sdk(server):
    with openai.OpenAI(
        base_url=f"http://{server.http}/v1", api_key="none", max_retries=0, timeout=PATIENCE
    ) as client:
        yield client


@pytest.fixture(scope="package")
def reference(stub):
    """The answer to SEEDED without speculation, which every client must get."""
    request = clients.request(PROMPT, **SEEDED)
    request.speculate = False
    choice = stub.Generate(request).choices[0]
    assert len(choice.token_ids) == SEEDED["max_tokens"] and len(set(choice.token_ids)) > 4
    return choice
