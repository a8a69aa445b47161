"""The candidates of `bench`: a model under each strategy, and on CUDA each of those under each set of options."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tf2onnx_ctpad.common.options import Options, describe, is_on, spoils_later_runs
from tf2onnx_ctpad.conv_transpose.strategies.registry import DEFAULT, STRATEGIES
from tf2onnx_ctpad.errors import CtpadWarning
from tf2onnx_ctpad.fixing import fix_request, repair
from tf2onnx_ctpad.ir.model import OnnxModel
from tf2onnx_ctpad.passes.serving_record import RECORDABLE, ServingRecord, recorded, write_record
from tf2onnx_ctpad.pipeline import Request
from tf2onnx_ctpad.targets import CUDA, Target

AS_IT_IS = "as it is"


@dataclass(frozen=True)
class Rewrite:
    model: OnnxModel
    layers_fallen_back: int = 0  # Layers that got `crop` instead.
    same_as: str | None = None  # An earlier rewrite that gave the same file, and is timed in its place.


@dataclass(frozen=True)
class Candidate:
    variant: str
    model: OnnxModel
    options: Options  # Those that differ from what the model records.


def label(variant: str, options: Options) -> str:
    return f"{variant} with {describe(options)}" if options else variant


def rewrites(loaded: OnnxModel, request: Request, targets: Sequence[Target] = ()) -> dict[str, Rewrite]:
    """Return the model as it is, under each strategy, and rewritten for each of `targets`."""
    ways = {name: replace(request, strategy=name) for name in STRATEGIES}
    ways |= {target.name: fix_request(loaded.proto, target.name, request.match) for target in targets}
    found = {AS_IT_IS: Rewrite(loaded.copy())}
    for name, way in ways.items():
        with warnings.catch_warnings():
            if (way.target or recorded(loaded.proto).target) is not CUDA:  # The race shows what each form is worth.
                warnings.simplefilter("ignore", CtpadWarning)
            model, rewritten, _ = repair(loaded, way)
        graph = model.proto.graph
        same_as = next((earlier for earlier, other in found.items() if other.model.proto.graph == graph), None)
        fallen_back = sum(bool(outcome.refusal) and outcome.applied == DEFAULT for outcome in rewritten.layers)
        found[name] = Rewrite(model, fallen_back, same_as)
    return found


def option_sets(provider: str, given: Options, stored: Options) -> list[dict[str, str]]:
    """Return every way to switch the options that the user has not set from what is `stored`, starting with none."""
    names = [name for name in RECORDABLE if name not in given] if provider == "cuda" else []
    subsets = (subset for count in range(len(names) + 1) for subset in itertools.combinations(names, count))
    switched = ({name: "0" if is_on(stored, name) else "1" for name in subset} for subset in subsets)
    # The file may be served by another release than the one that times it.
    return [options for options in switched if not options or not spoils_later_runs({**stored, **given, **options})]


def candidate_groups(
    variants: Mapping[str, Rewrite], provider: str, given: Options, stored: Options
) -> list[list[Candidate]]:
    """Group the candidates by their options. One group is open at a time, since all would not fit on a GPU."""
    distinct = {name: _without_options(item.model) for name, item in variants.items() if item.same_as is None}
    return [
        [Candidate(name, model, options) for name, model in distinct.items()]
        for options in option_sets(provider, given, stored)
    ]


def _without_options(loaded: OnnxModel) -> OnnxModel:
    """A variant runs under the options of its group alone."""
    record = recorded(loaded.proto)
    if record.options:
        loaded = loaded.copy()
        write_record(loaded.proto, ServingRecord(record.target))
    return loaded
