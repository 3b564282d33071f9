"""Chat templates that no model has: each varies one shape of call, with its own tags and whitespace."""

import functools
import re

from surecall.testing import _build_byte_level_tokenizer

END = "<|im_end|>"
_TOOL_LIST = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_REASONING = "{% if m.reasoning_content %}<muse>\n{{ m.reasoning_content }}\n</muse>\n{% endif %}"
_JSON = "{{ f.arguments | tojson }}"
_BARE = "{{ v if v is string else v | tojson }}"
_QUOTING_MACRO = (
    "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v.items() %}{{ k }}={{ show(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is iterable %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% elif v is none %}nil{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def repeat_for_arguments(argument, separator=""):
    joiner = f"{{{{ {separator!r} if not loop.last }}}}"
    return f"{{% for k, v in f.arguments.items() %}}{argument}{joiner}{{% endfor %}}"


def build_template(
    call,
    opening="",
    separator="",
    closing="",
    *,
    reasoning=_REASONING,
    text="{{ m.content or '' }}",
    preamble=None,
    header="<|turn|>assistant\n",
    prefill="",
    tool_list=_TOOL_LIST,
):
    """In the fragments, `m` is a message, `c` a call, `f` its function, and `k` and `v` an argument."""
    calls = (
        f"{opening}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ {separator!r} if not loop.last }}}}{{% endfor %}}{closing}"
    )
    assistant = (
        f"{header}{reasoning}{{% if m.tool_calls %}}{text if preamble is None else preamble}{calls}"
        f"{{% else %}}{text}{{% endif %}}"
    )
    source = (
        f"{tool_list}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{assistant}"
        f"{{% else %}}<|turn|>{{{{ m.role }}}}\n{{{{ m.content }}}}{{% endif %}}{END}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header}{prefill}{{% endif %}}"
    )
    # transformers trims the whitespace around blocks.
    return re.sub(r"\n *", lambda match: f"{{{{ {match[0]!r} }}}}", source)


TEMPLATES = {
    "json-other-keys": build_template(
        f'<act> {{"do": "{{{{ f.name }}}}", "with": {_JSON}}} </act>', separator=" "
    ),
    "json-name-last": build_template(
        f'{{"args": {_JSON}, "tool": "{{{{ f.name }}}}"}}', "<|acts|>[", ",", "]"
    ),
    "json-name-as-key": build_template(f'{{"{{{{ f.name }}}}": {_JSON}}}', "<|acts|>[", ", ", "]<|/acts|>"),
    "json-whole-call": build_template("<act>{{ c | tojson }}</act>", separator="\n\n"),
    "json-indented": build_template(
        "  {{ {'tool_name': f.name, 'parameters': f.arguments} | tojson(indent=2) | indent(2) }}",
        "\nPlan:\n```json\n[\n",
        ",\n",
        "\n]```\n",
        tool_list="{% for tool in tools %}{{ tool | tojson }}{% endfor %}",
    ),
    "json-after-a-word": build_template(
        f'{{"name": "{{{{ f.name }}}}", "arguments": {_JSON}}}', " invoke[", ", ", "]"
    ),
    "json-unmarked-list": build_template(
        f'{{"name": "{{{{ f.name }}}}", "arguments": {_JSON}}}', "[", ", ", "]", preamble=""
    ),
    "json-python-repr": build_template('<act>{"name": "{{ f.name }}", "input": {{ f.arguments }}}</act>'),
    "id-first": build_template(f"<|call|>{{{{ c.id }}}}<|name|>{{{{ f.name }}}}<|args|>{_JSON}<|done|>"),
    "index-in-tag": build_template(
        f"<act n={{{{ loop.index }}}} tool={{{{ f.name }}}}>{_JSON}</act>", "<acts>", "\n", "</acts>"
    ),
    "name-in-both-tags": build_template(f"<use:{{{{ f.name }}}}>{_JSON}</use:{{{{ f.name }}}}>"),
    "string-arguments": build_template("{{ '<|call|>' + f.name + '\\n' + f.arguments }}"),
    "null-content": build_template(
        f"{{% if m.content is not string %}}<|call|>{{{{ f.name }}}} {_JSON}{{% endif %}}"
    ),
    "required-reasoning": build_template(
        f"<|call|>{{{{ f.name }}}} {_JSON}",
        reasoning="{% if m.tool_calls %}{{ '<muse>' + m.thinking + '</muse>' }}{% endif %}",
    ),
    "no-tool-list": build_template(f"<|call|>{{{{ f.name }}}}\n~~~\n{_JSON}\n~~~", tool_list=""),
    "prefilled-reasoning": build_template(
        f"[CALL]{{{{ f.name }}}}[WITH]{_JSON}",
        reasoning="[PONDER]{{ m.reasoning_content }}[/PONDER]",
        prefill="[PONDER]",
    ),
    "key-and-value-tags": build_template(
        "<act>{{ f.name }}<|sep|>\n"
        + repeat_for_arguments(f"<k>{{{{ k }}}}</k> <v>{_BARE}</v>", "\n")
        + "</act>",
        "<acts>\n",
        "\n",
        "\n</acts>",
    ),
    "key-as-tag": build_template(
        '<run tool="{{ f.name }}">'
        + repeat_for_arguments(f"\n  <{{{{ k }}}}>{_BARE}</{{{{ k }}}}>")
        + "\n</run>"
    ),
    "type-before-key": build_template(
        "<|call|>{{ f.name }}\n"
        + repeat_for_arguments(
            f"<arg kind={{{{ 'text' if v is string else 'json' }}}} key={{{{ k }}}}>{_BARE}</arg>"
        )
        + "<|done|>"
    ),
    "json-values-in-tags": build_template(
        "<act {{ f.name }}>" + repeat_for_arguments("<arg {{ k }}>{{ v | tojson }}</arg>") + "</act>"
    ),
    "own-quoting": _QUOTING_MACRO + build_template("<|call|>run {{ f.name }}{{ show(f.arguments) }}<|done|>"),
    "python-lines": build_template(
        "tools.{{ f.name }}(" + repeat_for_arguments("{{ k }} = {{ v | tojson }}", ", ") + ")",
        "<code>\n",
        ";\n",
        "\n</code>",
    ),
    "channels": build_template(
        f" for={{{{ f.name }}}}<|body|>{_JSON}",
        separator="<|pause|><|turn|>assistant",
        header="<|turn|>assistant",
        reasoning="{% if m.reasoning_content %} for=me<|body|>{{ m.reasoning_content }}"
        "<|pause|><|turn|>assistant{% endif %}",
        text=" for=you<|body|>{{ m.content }}",
        preamble="{% if m.content %} for=log<|body|>{{ m.content }}<|pause|><|turn|>assistant{% endif %}",
    ),
    "recipient-line": build_template(
        f"{{{{ f.name }}}}\n{_JSON}",
        separator="@@@",
        header="<|turn|>assistant\n@@@",
        reasoning="",
        text="everyone\n{{ m.content }}",
        preamble="{% if m.content %}everyone\n{{ m.content }}@@@{% endif %}",
    ),
    "enclosed-answer": build_template(
        f"<act>{{{{ f.name }}}}: {_JSON}</act>", text="<say>{{ m.content }}</say>", preamble=""
    ),
    "channel-header": build_template(
        f" at=api.{{{{ f.name }}}}<|lane|>work json<|body|>{_JSON}",
        separator="<|pause|><|turn|>assistant",
        header="<|turn|>assistant",
        reasoning="",
        text="<|lane|>chat<|body|>{{ m.content }}",
        preamble="",
    ),
    "turn-per-call": build_template(
        f'<|call|>{{"name": "{{{{ f.name }}}}", "arguments": {_JSON}}}',
        separator="<|pause|>\n<|turn|>assistant\n",
    ),
}


@functools.cache
def build_tokenizer(template, special_pattern=r"<\|[^<>]+\|>"):
    """Return a byte-level tokenizer in which the matches of `special_pattern` are special tokens."""
    tokenizer = _build_byte_level_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens(sorted(set(re.findall(special_pattern, template))), special_tokens=True)
    return tokenizer
