import datetime
import itertools
import tracemalloc

import pytest

from kilnlm_runtime.chat import sandbox as template_sandbox
from kilnlm_runtime.chat.conversation import for_template
from kilnlm_runtime.chat.template import ChatTemplate
from kilnlm_runtime.errors import PromptError
from tests.support import llama_cpp_source

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def render(source):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(MESSAGES, {})


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ bos_token }}{{ add_generation_prompt }}{{ tools is none }}", "<s>TrueTrue"),
        ("{% generation %}{{ messages[1].content }}{% endgeneration %}!", "b!"),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "user"),
        (
            "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% endfor %}",
            "assistant",
        ),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        (
            "{% set n = namespace(k=0) %}{% for i in range(3) %}{% set n.k = i * 2 %}{% endfor %}{{ n.k }}",
            "4",
        ),
    ],
)
def test_what_real_templates_use(source, text):
    assert render(source) == text


def test_strftime_now():
    before = datetime.date.today()
    assert (
        before
        <= datetime.date.fromisoformat(render("{{ strftime_now('%Y-%m-%d') }}"))
        <= datetime.date.today()
    )


def test_raise_exception_gives_the_templates_reason():
    with pytest.raises(PromptError, match="refuses this conversation: no images"):
        render("{{ raise_exception('no images') }}")


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{% include 'other.jinja' %}",
        "{{ 'a' * 10**12 }}",
        "{{ 9 ** 99999999 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% for a in range(99) %}{{ 'a' * 9999999 }}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ 1 / 0 }}",
        "{% set s = 'a' * 99999 %}{% for a in s %}{% for b in s %}{% endfor %}{% endfor %}",
        "{% if",
    ],
)
def test_a_template_that_oversteps_or_fails_is_an_error(source, monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_SECONDS", 0.2)
    with pytest.raises(PromptError, match="chat template failed"):
        render(source)


def doubling(start, step, end="n.x"):
    return (
        f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{step}{{% endfor %}}{{{{ {end} }}}}"
    )


@pytest.mark.parametrize(
    "source",
    [
        *(
            doubling("'ab'", f"{{% set n.x = {step} %}}")
            for step in (
                "n.x + n.x",
                "n.x ~ n.x",
                "'%s%s' % (n.x, n.x)",
                "'{0}{0}'.format(n.x)",
                "[n.x, n.x] | join",
                "n.x.join(n.x)",
                "n.x.replace('a', n.x + n.x)",
                "n.x | replace('', n.x)",
                "[n.x] | map('replace', 'a', 'aa') | first",
                "[n.x, n.x]",
                "namespace(a=n.x, b=n.x)",
                "n.x | tojson",
            )
        ),
        doubling("'ab'", "{% set s %}{{ n.x }}{{ n.x }}{% endset %}{% set n.x = s %}"),
        doubling("'ab'", "{% set n.x = {'a': n.x, 'b': n.x} %}", "n.x | tojson"),
        doubling("[1]", "{% set n.x = n.x + n.x %}"),
        doubling("3", "{% set n.x = n.x * n.x %}"),
        "{% set s %}{% for _ in range(99999) %}" + "a" * 9999 + "{% endfor %}{% endset %}",
        "{{ 'a'.ljust(10**10) }}",
        "{{ 'a' | center(10**10) }}",
        "{{ '%9999999999d' % 1 }}",
        "{{ '{:>9999999999}'.format(1) }}",
        "{{ [1] | tojson(indent=10**10) }}",
    ],
    ids=lambda source: source[-70:],
)
def test_no_template_takes_much_memory(source, monkeypatch):
    monkeypatch.setattr(template_sandbox, "MAX_CHARACTERS", 1 << 16)
    monkeypatch.setattr(template_sandbox, "MAX_CHARACTERS_MADE", 1 << 19)
    tracemalloc.start()
    try:
        with pytest.raises(PromptError, match=r"too much text|too large"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 1 << 23
    finally:
        tracemalloc.stop()


def test_a_cancellation_passes_through_the_template():
    calls = itertools.count()

    def cancel():
        if next(calls) == 5:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        ChatTemplate("{% for _ in range(999) %}{% endfor %}", {}).render(MESSAGES, {}, check=cancel)


PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": PARAMETERS}}
]
FAMILY_TEMPLATES = """ibm-granite-granite-3.3-2B-Instruct ibm-granite-granite-4.0 Qwen-Qwen2.5-7B-Instruct
    Qwen-Qwen3-0.6B Qwen3-Coder Qwen3.5-4B LFM2-8B-A1B LFM2.5-Instruct LFM2.5-8B-A1B google-gemma-4-31B-it
    microsoft-Phi-3.5-mini-instruct mistralai-Ministral-3-14B-Reasoning-2512
    Mistral-Small-3.2-24B-Instruct-2506 openai-gpt-oss-120b meta-llama-Llama-3.1-8B-Instruct
    HuggingFaceTB-SmolLM3-3B google-gemma-2-2b-it mistralai-Mistral-Nemo-Instruct-2407"""


def conversation(arguments, **content):
    call = {"id": "abc123xyz", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it <warm> in Zürich?"},
        {"role": "assistant", "tool_calls": [call], **content},
        {"role": "tool", "tool_call_id": "abc123xyz", "content": "21"},
        {"role": "assistant", "content": "Yes. "},
    ]


@pytest.mark.parametrize("name", FAMILY_TEMPLATES.split())
def test_each_familys_template_renders_as_in_transformers(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source, constants = llama_cpp_source.template(name), {"bos_token": "<s>", "eos_token": "</s>"}
    sent, parsed = (
        conversation('{"city": "Zürich"}', content=None),
        conversation({"city": "Zürich"}, content=""),
    )
    cases = [(sent[:1], parsed[:1], None, False), (sent[::3], parsed[::3], None, True)]
    if "gemma-2" not in name:  # which has no tool role
        cases += [(sent[:3], parsed[:3], TOOLS, False), (sent, parsed, TOOLS, True)]
    for ours, theirs, tools, goes_on in cases:
        options = {"add_generation_prompt": not goes_on, "continue_final_message": goes_on, **constants}
        (expected,), _ = render_jinja_template([theirs], tools, chat_template=source, **options)
        assert (
            ChatTemplate(source, constants).render(for_template(ours), {"tools": tools}, goes_on) == expected
        )


def test_a_template_that_joins_the_arguments_to_text_gets_them_as_text():
    template = ChatTemplate("{{ '(' + messages[1].tool_calls[0].function.arguments }}", {})
    assert template.render(for_template(conversation('{"a":1}')), {}) == '({"a":1}'
