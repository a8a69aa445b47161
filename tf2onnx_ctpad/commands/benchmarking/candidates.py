"""The candidates of `bench`: a model under each strategy, and on CUDA each of those under each set of options."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tf2onnx_ctpad.commands.converting.fixing import repair
from tf2onnx_ctpad.common.options import CHANNELS_LAST, CUDA_GRAPH, FUSED_BIAS, Options, describe
from tf2onnx_ctpad.conv_transpose.strategies.registry import STRATEGIES
from tf2onnx_ctpad.graph.storage import OnnxFile
from tf2onnx_ctpad.passes.job import RewriteOptions

AS_IT_IS = "as it is"
BENCHMARKED_OPTIONS = (CHANNELS_LAST, FUSED_BIAS, CUDA_GRAPH)


@dataclass(frozen=True)
class Rewrite:
    model: OnnxFile
    layers_fallen_back: int = 0  # Layers that got `crop` instead.
    same_as: str | None = None  # An earlier rewrite that gave the same file, and is timed in its place.


@dataclass(frozen=True)
class Candidate:
    variant: str
    model: OnnxFile
    options: Options  # Those of BENCHMARKED_OPTIONS that are on.


def label(variant: str, options: Options) -> str:
    return f"{variant} with {describe(options)}" if options else variant


def rewrites(loaded: OnnxFile, options: RewriteOptions) -> dict[str, Rewrite]:
    found: dict[str, Rewrite] = {}
    for name in (AS_IT_IS, *STRATEGIES):
        model = loaded.copy()
        outcomes = [] if name == AS_IT_IS else repair(model, replace(options, strategy=name)).outcomes
        same_as = next((earlier for earlier, other in found.items() if other.model.model == model.model), None)
        found[name] = Rewrite(model, sum(bool(outcome.refusal) for outcome in outcomes), same_as)
    return found


def option_sets(provider: str, given: Options) -> list[dict[str, str]]:
    """Return every combination of the benchmarked options that the user has not set, starting with none."""
    names = [name for name in BENCHMARKED_OPTIONS if name not in given] if provider == "cuda" else []
    subsets = (subset for count in range(len(names) + 1) for subset in itertools.combinations(names, count))
    return [dict.fromkeys(subset, "1") for subset in subsets]


def candidate_groups(variants: Mapping[str, Rewrite], provider: str, given: Options) -> list[list[Candidate]]:
    """Group the candidates by their options. One group is open at a time, since all would not fit on a GPU."""
    distinct = {name: rewrite.model for name, rewrite in variants.items() if rewrite.same_as is None}
    return [
        [Candidate(name, model, options) for name, model in distinct.items()]
        for options in option_sets(provider, given)
    ]
