"""What a release offered must stay. Each file in data/released was recorded from that release: never regenerate one.

The JSON reports' fields are held by end_to_end/test_stored_formats.py.
"""

import dataclasses
import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import tf2onnx_ctpad
from tf2onnx_ctpad.cli.main import build_parser

NEW_DEFAULTS = ("state_as_io", "match")  # CHANGELOG.md has their upgrade steps.
RELEASES = sorted(Path(__file__).parent.glob("data/released/*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def test_names_and_signatures(release):
    assert set(release["names"]) <= set(tf2onnx_ctpad.__all__)
    for name, released in release["signatures"].items():
        parameters = inspect.signature(attrgetter(name)(tf2onnx_ctpad)).parameters.values()
        today = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
        positional = [item for item in released if item[1] != "KEYWORD_ONLY"]
        released = [item for item in released if item[0] not in NEW_DEFAULTS]
        today = [item for item in today if item[0] not in NEW_DEFAULTS]
        assert today[: len(positional)] == positional, name
        assert [item for item in released if item not in today] == [], name
        assert [item for item in today if item not in released and item[2] is None] == [], name  # newly required


def test_reports_keep_their_members(release):
    for name, members in release["members"].items():
        report = getattr(tf2onnx_ctpad, name)
        assert set(members) <= {*dir(report), *(field.name for field in dataclasses.fields(report))}


def test_flags(release):
    commands = build_parser()._subparsers._group_actions[0].choices
    for command, released in release["commands"].items():
        actions = commands[command]._actions
        today = {flag: action for action in actions for flag in action.option_strings or [action.dest]}
        for flag, was in released.items():
            action = today[flag]
            assert set(was["spellings"]) <= set(action.option_strings), (command, flag)
            assert (action.nargs, action.required) == (was["nargs"], was["required"]), (command, flag)
            assert set(was["choices"]) <= set(action.choices or ()), (command, flag)
        assert not [
            flag
            for flag, action in today.items()
            if action.required and released.keys().isdisjoint(action.option_strings or [flag])
        ]


def test_an_abbreviation_that_a_new_flag_would_make_ambiguous():
    assert build_parser().parse_args(["convert", "m.keras", "--op", "13"]).opset == 13
    assert build_parser().parse_args(["fix", "m.onnx", "-o", "n.onnx", "--ta", "serve"]).tag == "serve"
