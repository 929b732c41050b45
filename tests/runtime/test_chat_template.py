import datetime

import pytest

from kilnlm_runtime.chat_template import ChatTemplate
from kilnlm_runtime.errors import PromptError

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
    with pytest.raises(PromptError, match="refuses this conversation: roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")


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
        "{% if",
    ],
)
def test_a_template_that_oversteps_or_fails_is_an_error(source):
    with pytest.raises(PromptError, match="chat template failed"):
        render(source)
