from coordinator.api.soak import load


def test_a_short_soak_meets_every_kind_of_client(tiny_model):
    kinds = load.run(tiny_model, requests=200, client_count=40, rounds=1)["requests"]
    assert sum(kinds.values()) == 200 and len(kinds) == 11
