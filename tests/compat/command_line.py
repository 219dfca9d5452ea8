"""Prints the commands, options and arguments of the installed joulepace, as a JSON list of facts.

It runs as a process of its own, because starting the command installs signal handlers.
"""

import json
import re
import runpy

import click

_NONSENSE = "?"
_NUMBERS = ("-1", "0", "0.5", "1", "2", "100", "100000")


def _root_command():
    """Start `python -m joulepace`, and keep the command that it would have run."""
    started = []
    click.Group.main = lambda self, *args, **kwargs: started.append(self)
    runpy.run_module("joulepace", run_name="__main__")
    return started[0]


def _refusal(parameter, context, text):
    try:
        parameter.type.convert(text, parameter, context)
    except (click.UsageError, ValueError) as error:
        return str(error)
    return None


def _accepted_values(parameter, context):
    """Find an option's choices by trying the words of its help and of its error message."""
    refusal = _refusal(parameter, context, _NONSENSE)
    if refusal is None:
        return ["any text"]
    hints = f"{refusal} {parameter.metavar or ''} {getattr(parameter, 'help', '') or ''}"
    choices = [
        word
        for word in re.findall(r"[a-z][\w-]*", hints)
        # What also takes this word with a letter added takes free text, and has no choices.
        if _refusal(parameter, context, f"{word}x")
    ]
    return [text for text in (*choices, *_NUMBERS) if not _refusal(parameter, context, text)]


def _default(parameter):
    """Return the default as text. Releases of click differ in how they say that there is none."""
    default = parameter.default
    if isinstance(default, list | tuple):
        return ",".join(map(str, default)) or "none"
    if default is None or default is False or type(default).__name__ == "Sentinel":
        return "none"
    return f"{default:g}" if isinstance(default, float) else str(default)


def _parameter_facts(label, parameter, context):
    yield f"{label} defaults to {_default(parameter)}"
    if getattr(parameter, "is_flag", False):
        yield f"{label} is a flag"
        return
    yield f"{label} takes {parameter.nargs} value(s)"
    if parameter.multiple:
        yield f"{label} may be repeated"
    for text in _accepted_values(parameter, context):
        yield f"{label} accepts {text}"


def _command_facts(name, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    required = []
    position = 0
    for parameter in command.get_params(context):
        if isinstance(parameter, click.Argument):
            position += 1
            spellings = [f"argument {position}"]
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
        for spelling in spellings:
            yield from _parameter_facts(f"{name} {spelling}", parameter, context)
        if parameter.required:
            required.append(spellings[0])
    yield f"{name} requires {', '.join(sorted(required)) or 'nothing'}"
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            subcommand = command.get_command(context, child)
            yield from _command_facts(f"{name} {child}", subcommand, context)


if __name__ == "__main__":
    print(json.dumps(list(_command_facts("joulepace", _root_command()))))
