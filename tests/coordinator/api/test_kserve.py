"""KServe's inference service, through stock tritonclient."""

import json
import queue
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from coordinator.api.cases import MODEL, PROMPT, SEEDED
from harness import clients
from harness.program import CHECKOUT, PATIENCE

i32, f32, u64 = np.int32, np.float32, np.uint64
LEGACY = {
    "max_tokens": i32(24),
    "temperature": f32(0.8),
    "top_p": f32(0.95),
    "random_seed": u64(42),
    "end_id": i32(-1),
    "pad_id": i32(2),
    "stop_words": "",
    "bad_words": "",
    "beam_width": i32(1),
}
CURRENT = {f"sampling_param_{name}": value for name, value in SEEDED.items()}
VLLM = {
    "sampling_parameters": json.dumps({name: str(value) for name, value in SEEDED.items()}),
    "exclude_input_in_output": True,
}


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc) as connected:
        yield connected


def inputs(values, shape=(1,), prompt=PROMPT):
    tensors = []
    for name, value in {"text_input": prompt, **values}.items():
        array = np.full(shape, value, dtype=object if isinstance(value, str | bytes) else None)
        tensors.append(triton.InferInput(name, list(shape), np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    return tensors


def stream(client, requests, **options):
    """For each id, the results before the flagged one and that one; or its error."""
    arrivals = queue.Queue()
    client.start_stream(lambda result, error: arrivals.put(error or result))
    for name, tensors in requests.items():
        client.async_stream_infer("ensemble", tensors, request_id=name, **options)
    results, errors, unfinished = {name: [] for name in requests}, [], len(requests)
    while unfinished:
        arrival = arrivals.get(timeout=PATIENCE)
        if isinstance(arrival, InferenceServerException):
            errors.append(arrival.message())
            unfinished -= 1
        else:
            results[arrival.get_response().id].append(arrival)
            unfinished -= arrival.get_response().parameters["triton_final_response"].bool_param
    client.stop_stream()
    assert arrivals.empty()
    return results, errors


def text_of(results):
    return b"".join(result.as_numpy("text_output").item() for result in results).decode()


def test_our_proto_agrees_with_tritons(tmp_path):
    compiled = tmp_path / "set"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{CHECKOUT}/proto", f"-o{compiled}"]
    subprocess.run([*protoc, "inference/kserve.proto"], check=True)
    (ours,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    theirs = descriptor_pb2.FileDescriptorProto.FromString(service_pb2.DESCRIPTOR.serialized_pb)
    theirs.MergeFromString(model_config_pb2.DESCRIPTOR.serialized_pb)

    def fields(messages, path=""):
        for message in messages:
            yield from fields(message.nested_type, f"{path}{message.name}.")
            for f in message.field:
                yield path + message.name, f.name, f.number, f.type, f.label, f.type_name

    def methods(file):
        (service,) = file.service
        for m in service.method:
            yield service.name, m.name, m.input_type, m.output_type, m.client_streaming, m.server_streaming

    assert set() < set(fields(ours.message_type)) <= set(fields(theirs.message_type))
    assert set() < set(methods(ours)) <= set(methods(theirs))
    assert {(v.name, v.number) for v in ours.enum_type[0].value} <= set(model_config_pb2.DataType.items())


def test_probes_and_descriptions(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(MODEL) and client.is_model_ready("ensemble", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(MODEL, "2")
    assert client.get_server_metadata().name == "gorgon"
    described = {tensor.name: tensor.datatype for tensor in client.get_model_metadata(MODEL).inputs}
    assert {*LEGACY, *CURRENT, *VLLM, "streaming"} <= described.keys()
    assert [described[name] for name in ("text_input", "random_seed", "top_p")] == ["BYTES", "UINT64", "FP32"]
    config = client.get_model_config(MODEL).config
    assert config.model_transaction_policy.decoupled
    assert [port.name for port in config.input if not port.optional] == ["text_input"]
    with pytest.raises(InferenceServerException, match="NOT_FOUND"):
        client.get_model_metadata("other")


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
@pytest.mark.parametrize(
    ("dialect", "switch"), [(LEGACY, "stream"), (CURRENT, "streaming"), (VLLM, "stream")]
)
def test_every_dialect_gets_the_same_tokens(client, reference, dialect, switch, shape):
    whole = client.infer(MODEL, inputs(dialect, shape), request_id="7")
    assert whole.get_response().id == "7" and whole.as_numpy("text_output").shape == shape
    assert whole.as_numpy("output_ids").ravel().tolist() == reference.token_ids
    assert text_of([whole]) == reference.text

    results, _ = stream(client, {"a": inputs({**dialect, switch: True}, shape)})
    assert text_of(results["a"][:-1]) == reference.text and text_of(results["a"][-1:]) == ""


def test_one_stream_carries_many_requests_and_a_bad_one_fails_alone(client, reference):
    requests = {str(index): inputs({**LEGACY, "stream": index % 2 == 0}) for index in range(8)}
    requests["3"] = inputs({"top_p": f32(3)})
    results, errors = stream(client, requests, enable_empty_final_response=True)
    assert len(errors) == 1 and "top_p" in errors[0] and results.pop("3") == []
    for *payload, final in results.values():
        assert text_of(payload) == reference.text and not final.get_response().outputs


def test_the_vllm_dialect_repeats_the_prompt_unless_it_streams(client, reference):
    values = {"sampling_parameters": VLLM["sampling_parameters"]}
    results, _ = stream(client, {"whole": inputs(values), "live": inputs({**values, "stream": True})})
    assert len(results["whole"]) == 1 and text_of(results["whole"]) == PROMPT + reference.text
    assert text_of(results["live"]) == reference.text


def test_parameters_choices_and_chosen_outputs(client, stub):
    outputs = [triton.InferRequestedOutput(name) for name in ("output_ids", "output_log_probs")]
    result = client.infer(
        MODEL, inputs({"return_log_probs": True}), outputs=outputs, parameters={**SEEDED, "n": 2}
    )
    expected = stub.Generate(clients.request(**SEEDED, n=2, logprobs=0)).choices
    assert result.as_numpy("text_output") is None
    assert result.as_numpy("output_ids").tolist() == [choice.token_ids for choice in expected]
    assert result.as_numpy("output_log_probs")[1] == pytest.approx([s.logprob for s in expected[1].logprobs])


def test_typed_contents_and_malformed_tensors(server, reference):
    def tensor(name, datatype, shape, **contents):
        return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}

    with clients.channel(server.grpc) as channel:

        def infer(*tensors, raw=()):
            message = service_pb2.ModelInferRequest(model_name=MODEL, inputs=tensors, raw_input_contents=raw)
            return triton.InferResult(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(message))

        result = infer(
            tensor("input_ids", "INT32", [1, len(PROMPT)], int_contents=list(PROMPT.encode())),
            tensor("sampling_parameters", "BYTES", [1], bytes_contents=[json.dumps(SEEDED).encode()]),
        )
        assert result.as_numpy("output_ids").ravel().tolist() == reference.token_ids

        for shape, raw in [
            ([1], [b"\xff\xff\xff\x7fab"]),
            ([1], [b"\x01\0\0\0ab"]),
            ([1], [b"\x01"]),
            ([1], [b"", b""]),
            ([1], []),
            ([-1], [b""]),
            ([1 << 40, 1 << 40], [b""]),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                infer(tensor("text_input", "BYTES", shape), raw=raw)
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (inputs({"lora_task_id": u64(1)}), "lora_task_id"),
        (inputs({"sampling_parameters": '{"guided_json": 1}'}), "guided_json"),
        (inputs({"sampling_parameters": "{"}), "sampling_parameters is not valid JSON"),
        (inputs({"max_tokens": f32(1.5)}), "max_tokens must be an integer"),
        (inputs({}, prompt=b"\xff"), "UTF-8"),
        (inputs({}, shape=(2,)), "text_input must have one element"),
        (inputs({"max_tokens": 1})[1:], "text_input"),
    ],
)
def test_bad_inputs_are_refused_by_name(client, tensors, words):
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{words}"):
        client.infer(MODEL, tensors)


def test_the_inputs_of_the_bare_tensorrt_llm_model(client, stub):
    values = {
        "input_ids": [49, 44, 2, 2],
        "input_lengths": [2],
        "request_output_len": [5],
        "runtime_top_k": [1],
    }
    tensors = [triton.InferInput(name, [1, len(row)], "INT32") for name, row in values.items()]
    for tensor, row in zip(tensors, values.values(), strict=True):
        tensor.set_data_from_numpy(np.array([row], dtype=i32))
    expected = stub.Generate(clients.request([49, 44], max_tokens=5, temperature=0)).choices[0].token_ids
    assert client.infer("tensorrt_llm", tensors).as_numpy("output_ids").tolist() == [[list(expected)]]
