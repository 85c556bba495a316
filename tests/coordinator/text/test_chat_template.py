"""Our chat templates against Transformers'."""

import json
import random
import shutil

import pytest
from text_samples import family_folder, seeded_strings
from tokenizers import Tokenizer

from harness.text_tool import ask, encode, refusal

HELLO = [{"role": "user", "content": "Hello"}]
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)

# The constructs that Mistral's and Qwen3's templates rely on, with a file's usual last newline.
DEMANDING = """\
{%- set state = namespace(last_user=-1) %}
{%- for message in messages[::-1] %}
    {%- if state.last_user < 0 and message.role == "user" and not message.content.startswith('<') %}
        {%- set state.last_user = (messages|length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{{ bos_token }}{{ messages | selectattr("role", "equalto", "user") | list | length }}
  {% for message in messages %}
    {% if loop.index0 > state.last_user and message.content is string %}
{{ message.content.split('</think>')[-1].lstrip('\\n') }}
    {% elif message.tool_calls is not defined or message.tool_calls is none %}
[{{ message['role'] | upper }}] {{ message['content'] | trim + eos_token }}
    {% endif %}
  {% endfor %}
{{ 'go' if add_generation_prompt else 'stop' }}
"""


def seeded_chats(count):
    generator = random.Random(0)
    texts = iter(seeded_strings(count * 6, ["{{ 1 }}", "{% if %}", "</think>", "\\n"]))
    for _ in range(count):
        roles = (
            ["system"] * generator.randint(0, 1) + ["user", "assistant"] * generator.randint(0, 2) + ["user"]
        )
        chat = [{"role": role, "content": next(texts)} for role in roles[: generator.randint(1, len(roles))]]
        yield {"chat": chat, "generation_prompt": generator.random() < 0.5}


def assert_agrees(folder, source, choice=""):
    from transformers.utils.chat_template_utils import render_jinja_template

    config = json.loads((folder / "tokenizer_config.json").read_text())
    names = {name: config[name] for name in ["bos_token", "eos_token"] if config[name]}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    questions = list(seeded_chats(300))
    for question, answer in zip(questions, ask(["render", folder, choice], questions), strict=True):
        [expected], _ = render_jinja_template(
            [question["chat"]],
            chat_template=source,
            add_generation_prompt=question["generation_prompt"],
            **names,
        )
        assert answer["text"] == expected
        assert answer["ids"] == tokenizer.encode(expected, add_special_tokens=False).ids


def test_smollm2(smollm2):
    assert_agrees(smollm2, json.loads((smollm2 / "tokenizer_config.json").read_text())["chat_template"])


@pytest.mark.parametrize(
    ("family", "name"), [("llama3", "meta-llama-Llama-3.1-8B-Instruct"), ("qwen", "Qwen-Qwen2.5-7B-Instruct")]
)
def test_published_templates(request, shared, family, name):
    file = shared / "data" / "chat_templates" / f"{name}.jinja"
    assert_agrees(family_folder(request, family), file.read_text(), file)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_demanding_template_from_a_file(tiny_model, tmp_path, newline):
    (tmp_path / "template").write_text(DEMANDING, newline=newline)
    assert_agrees(tiny_model, DEMANDING, tmp_path / "template")


def test_vicuna_is_built_in_and_has_one_bos(request):
    chat = [*HELLO, {"role": "assistant", "content": "Hi!"}, {"role": "user", "content": "Bye"}]
    questions = [{"chat": chat}, {"chat": chat, "special": True}]
    questions.append({"chat": [{"role": "system", "content": "Be brief."}, *HELLO]})
    plain, with_special, with_system = ask(["render", family_folder(request, "vicuna")], questions)
    assert plain["text"] == f"<s>{VICUNA_SYSTEM} USER: Hello ASSISTANT: Hi!</s>USER: Bye ASSISTANT:"
    assert plain["ids"][0] == 1
    assert plain["ids"].count(1) == 1
    assert with_special["ids"] == plain["ids"]
    assert with_system["text"] == "<s>Be brief. USER: Hello ASSISTANT:"


def test_vicunas_first_word_keeps_its_space_without_legacy(request, tmp_path):
    original = family_folder(request, "vicuna")
    shutil.copy(original / "tokenizer.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"legacy": false}')
    expected = encode(original, [f"{VICUNA_SYSTEM} USER: Hello ASSISTANT:"], special=True)
    answers = ask(["render", tmp_path, "vicuna"], [{"chat": HELLO}, {"chat": HELLO, "special": True}])
    assert [answer["ids"] for answer in answers] == expected * 2


def test_a_served_vicuna_chat_keeps_that_space_too(request, gorgon, tiny_model, tmp_path):
    original = family_folder(request, "vicuna")
    shutil.copy(original / "tokenizer.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"legacy": false}')
    config = json.loads((tiny_model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "vocab_size": 32000}))
    model = ["--model", tmp_path, "--random-weights", "--chat-template", "vicuna"]
    [result] = gorgon.json("generate", *model, "--chat", "--prompt", "Hello", "--max-tokens", 1)["results"]
    [expected] = encode(original, [f"{VICUNA_SYSTEM} USER: Hello ASSISTANT:"], special=True)
    assert result["prompt_token_ids"] == expected


def test_a_tokenizer_named_without_its_folder(tiny_model, tmp_path, monkeypatch):
    folder = tmp_path / "vicuna"
    folder.mkdir()
    shutil.copy(tiny_model / "tokenizer.json", folder)
    monkeypatch.chdir(folder)
    [answer] = ask(["render", "tokenizer.json"], [{"chat": HELLO}])
    assert answer["text"].endswith("USER: Hello ASSISTANT:")


def test_a_chosen_json_file_is_not_taken_for_jinja(tiny_model):
    [answer] = ask(["render", tiny_model, tiny_model / "tokenizer_config.json"], [{"chat": HELLO}])
    assert answer["text"] == "<s>user: Hello</s>assistant: "
    message = refusal(["render", tiny_model, tiny_model / "config.json"])
    assert "config.json: chat_template is missing" in message


def test_where_templates_are_found(tiny_model, tmp_path):
    def rendered(choice=""):
        [answer] = ask(["render", tmp_path, choice], [{"chat": HELLO}])
        return answer.get("text") or answer["error"]

    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    assert "--chat-template" in rendered()
    assert rendered("vicuna").endswith("USER: Hello ASSISTANT:")
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert rendered() == "config"
    (tmp_path / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    assert rendered("{{ messages[0].content }}!") == "Hello!"
    (tmp_path / "chat_template.jinja").write_text("{% for %}")
    assert "--chat-template" in rendered()


def test_refusals(tiny_model, tmp_path):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('Start with a user') }}{% endif %}ok"
    chats = [[], [{"role": "", "content": "x"}], [{"role": "tool", "content": "x"}], HELLO]
    empty, no_role, refused, fine = ask(["render", tiny_model, strict], [{"chat": chat} for chat in chats])
    assert "messages is empty" in empty["error"]
    assert "messages[0].role" in no_role["error"]
    assert "Start with a user" in refused["error"]
    assert "\n" not in refused["error"]
    assert fine["text"] == "ok"
    assert "does not parse" in refusal(["render", tiny_model, "{% if x %}"])
    assert "missing.jinja: No such file" in refusal(["render", tiny_model, tmp_path / "missing.jinja"])
