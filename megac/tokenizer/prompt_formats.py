"""The formats of Megatron's SFTTokenizer, as chat templates. "default" is the tokenizer's own template."""

_NEMOTRON_H = """\
{%- for message in messages %}
    {%- if message.role == 'system' %}
        {{- '<SPECIAL_10>System\\n' ~ message.content | trim ~ '\\n' }}
    {%- elif message.role == 'user' %}
        {{- '<SPECIAL_11>User\\n' ~ message.content | trim ~ '\\n<SPECIAL_11>Assistant\\n' }}
    {%- elif message.role == 'assistant' %}
        {%- generation %}{{ message.content | trim ~ '\\n' }}{% endgeneration %}
    {%- endif %}
{%- endfor %}"""

_NEMOTRON_NANO = """\
{%- set headers = {'system': '<SPECIAL_10>System\\n', 'user': '<SPECIAL_11>User\\n'} %}
{%- for message in messages %}
    {%- if message.role in headers %}
        {{- headers[message.role] ~ message.content | replace('/think', '') | replace('/no_think', '') | trim ~ '\\n' }}
    {%- elif message.role == 'assistant' %}
        {{- '<SPECIAL_11>Assistant\\n' }}
        {%- generation %}{{ message.content | trim ~ '\\n<SPECIAL_12>\\n' }}{% endgeneration %}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<SPECIAL_11>Assistant\\n' }}{% endif %}"""

_IDENTITY = """\
{%- for message in messages %}
    {%- if message.role == 'assistant' %}{% generation %}{{ message.content }}{% endgeneration %}
    {%- else %}{{ message.content }}{% endif %}
{%- endfor %}"""

PROMPT_FORMATS = {
    "nemotron-h-aligned": _NEMOTRON_H,
    "nemotron-nano-v2": _NEMOTRON_NANO,
    "identity": _IDENTITY,
    "default": None,
}
