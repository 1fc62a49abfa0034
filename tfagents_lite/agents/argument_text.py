"""Agents and their arguments as text, in recipes, on the command line and in a run's `config.json`.

The text is Python's syntax, but it is read and never run: only literals and our own parts can be written.
"""

import ast
import inspect
from typing import Any

import tfagents_lite as rl
from tfagents_lite import checks

AGENTS = list(rl._ALGORITHMS)
"""Found by name, since importing the classes would import TensorFlow."""
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def agent_name(text: str) -> str:
    """The class name for "ppo", "QR-DQN", "sync_dqn" and so on."""
    names = {name.lower(): name for name in AGENTS}
    key = text.lower().replace("-", "").replace("_", "")
    if key not in names:
        raise ValueError(f"There is no agent {text!r}: choose from {', '.join(names)}.{checks.suggestion(key, names)}")
    return names[key]


def plain(name: str, text: str) -> Any:
    """The value as JSON can hold it: the literal if it is one, and otherwise tidied text for `build`."""
    tree = _parse(name, text)
    holds_parts = any(isinstance(node, ast.Call) for node in ast.walk(tree))
    return ast.unparse(tree) if holds_parts else _value(name, tree)


def constraints(items: list[str] | None) -> dict[str, Any]:
    """That argument, if there are items such as "lost=4", in the form that `plain` gives."""
    limits = {}
    for key, equals, text in (item.partition("=") for item in items or ()):
        if not (equals and text) or key.endswith(("<", ">")) or key in limits:
            raise ValueError(
                f"--constraints takes each KEY=LIMIT once, as in 'fill=AtLeast(0.9)', not {key + equals + text!r}."
            )
        limits[key] = f"{key!r}: {ast.unparse(_parse(f'The limit of {key}', text))}"
    return {"constraints": plain("constraints", f"{{{', '.join(limits.values())}}}")} if limits else {}


def build(arguments: dict[str, Any]) -> dict[str, Any]:
    """Turns texts such as "RND(weight=0.5)" into new parts, and leaves other values as they are."""
    return {
        name: _value(name, _parse(name, value)) if isinstance(value, str) else value
        for name, value in arguments.items()
    }


def keywords(text: str) -> dict[str, Any]:
    """The arguments in what follows a call's opening bracket, as in "gamma=0.9, intrinsic=RND())"."""
    call = _parse("The agent", f"agent({text}")
    if not isinstance(call, ast.Call) or call.args or not all(item.arg for item in call.keywords):
        raise ValueError(f"An agent's arguments are keywords, as in dqn(n_step=3), not ({text}.")
    return {str(item.arg): _value(str(item.arg), item.value) for item in call.keywords}


def _parse(name: str, text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except SyntaxError:
        raise _unreadable(name, text) from None


def _value(name: str, node: ast.expr) -> Any:
    match node:
        case ast.Constant(value=int() | float() | str() | None):
            return node.value
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.BinOp(ast.Constant(value=float() as share), ast.Mult(), ast.Constant(value=int() as steps)):
            return max(1, round(share * steps))  # A recipe's share of the run.
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(name, item) for item in items]
        case ast.Dict(keys=keys, values=items) if None not in keys:
            return {_value(name, key): _value(name, item) for key, item in zip(filter(None, keys), items, strict=True)}
        case ast.Call(func=ast.Name(id=part) | ast.Attribute(attr=part)):
            kind = _part(name, part)
            arguments = [_value(name, item) for item in node.args]
            keywords = {str(item.arg): _value(name, item.value) for item in node.keywords}
            try:
                return kind(*arguments, **keywords)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} cannot be {ast.unparse(node)}: {error}") from None
    raise _unreadable(name, ast.unparse(node))


def _part(name: str, part: str) -> type:
    import keras

    for module in (rl, rl.schedules, rl.models, keras.optimizers):
        if part not in AGENTS and inspect.isclass(kind := getattr(module, part, None)):
            return kind
    raise ValueError(f"{name} names {part}, which is not in rl, rl.schedules, rl.models or keras.optimizers.")


def _unreadable(name: str, text: str) -> ValueError:
    return ValueError(f"{name} cannot be {text!r}: write a number, a word, a list or a part such as RND(weight=0.5).")
