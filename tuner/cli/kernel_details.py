"""Prints the output of `tune show`: one kernel's details, its source or its assembly.

The functions take a list of kernels. For a MoE layer, the name that the user gives stands for two
kernels, one for each of the layer's GEMMs (its stages). For any other op, the list has one kernel.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import click

from tuner.build.cache import KernelCache
from tuner.build.recipe import Build, Failure, Recipe
from tuner.cli.options import print_json
from tuner.cli.terminal import say
from tuner.devices import Device
from tuner.errors import NoKernelError, TuneError
from tuner.explore import listings, names
from tuner.explore.main_loop import MATRIX, InstructionMix, instruction_mix
from tuner.explore.names import GeneratedKernel
from tuner.explore.reasons import TimeBreakdown, broken_rule, time_breakdown
from tuner.kernels import registry
from tuner.ops.problem import Problem
from tuner.values import counted

_RESOURCE_TITLES = {
    "registers": "registers of a thread",
    "spills": "spilled registers",
    "lds_bytes": "LDS in bytes",
    "occupancy": "waves on a SIMD",
}


def find_valid(problem: Problem, device: Device, name: str, split_k: int) -> list[GeneratedKernel]:
    """Returns the kernel of this name, or the kernels of both stages if it names a MoE layer.

    Raises:
        TuneError: If `tune` generates no such kernel, or the kernel is invalid for the shape.
    """
    problem.require_fit(device)
    kernels = names.generated_kernels(problem, device, name, split_k)
    if not kernels:
        for family in registry.families_for(problem, device):
            if not family.why_unavailable() and family.owns(problem, name):
                raise TuneError(
                    f"'{name}' belongs to {family.title}, and `show` explains only the kernels "
                    "that tune generates; --top lists some"
                )
        raise names.unknown_kernel(problem, device, name)
    for kernel in kernels:
        if rule := broken_rule(kernel, device):
            raise names.invalid_kernel(problem, device, kernel.candidate, str(rule))
    return kernels


def print_source(kernels: Sequence[GeneratedKernel], device: Device) -> None:
    for kernel in kernels:
        click.echo(listings.source(kernel.recipe(device)))


def print_assembly(kernels: Sequence[GeneratedKernel], device: Device) -> None:
    for kernel in kernels:
        recipe = kernel.recipe(device)
        click.echo(listings.assembly(recipe, _cached_build(recipe), device))


def print_details(
    kernels: Sequence[GeneratedKernel], shape: Problem, device: Device, as_json: bool
) -> None:
    """Prints each kernel's parameters, resources, main loop and estimated time."""
    documents = []
    for index, kernel in enumerate(kernels):
        family, problem, candidate = kernel
        recipe = kernel.recipe(device)
        build = _cached_build(recipe)
        parameters = family.named_parameters(problem, candidate) | {"splitK": candidate.split_k}
        mix = instruction_mix(listings.assembly(recipe, build, device))
        breakdown = time_breakdown(kernel, device)
        if as_json:
            estimate = dataclasses.asdict(breakdown) | {"binding_limit": breakdown.binding_limit}
            document = {
                "kernelName": candidate.kernel,
                "family": family.title,
                "parameters": parameters,
                "resources": dataclasses.asdict(build.resources),
                "main_loop": mix._asdict(),
                "estimate": estimate,
            }
            documents.append(document)
            continue
        if index > 0:
            click.echo()
        click.secho(candidate.kernel, bold=True)
        say(f"{family.title} on {device.card}, for {shape}")
        _print_pairs("Template parameters", parameters)
        _print_resources(build)
        _print_mix(mix)
        _print_breakdown(breakdown, device)
    if as_json:
        print_json(documents)


def _cached_build(recipe: Recipe) -> Build:
    """Returns the recipe's compiled kernel, and compiles it first if the cache lacks it."""
    outcome = KernelCache().get(recipe.digest, recipe.toolchain())
    if outcome is None:
        from tuner.cli.tuning import working
        from tuner.search.building import build

        with working(jobs=1) as (executor, progress):
            progress.note("Compiling the kernel, which the cache will keep.")
            (outcome,) = build([recipe], executor, progress)
    if isinstance(outcome, Failure):
        raise NoKernelError(f"the kernel does not compile: {outcome.message}; --source prints it")
    return outcome


def _print_pairs(title: str, pairs: Mapping[str, Any]) -> None:
    click.secho(f"\n{title}", bold=True)
    width = max(map(len, pairs))
    for name, value in pairs.items():
        click.echo(f"  {name:<{width}}  {value}")


def _print_resources(build: Build) -> None:
    resources = dataclasses.asdict(build.resources)
    # A zero usually means that the compiler did not report the figure, so it is not printed. But
    # LDS can really be zero, and so can spills if the compiler reported the registers.
    shown_if_zero = ["lds_bytes", "spills"] if resources["registers"] else ["lds_bytes"]
    reported = {
        title: f"{resources[name]:,}"
        for name, title in _RESOURCE_TITLES.items()
        if resources[name] or name in shown_if_zero
    }
    _print_pairs("Resources, from the compiler", reported)


def _print_mix(mix: InstructionMix) -> None:
    counts = {kind: f"{count:>4}" for kind, count in mix.counts.items()}
    if mix.matrix_instructions:
        counts[MATRIX] += f"  {', '.join(mix.matrix_instructions)}"
    where = "Main loop" if mix.is_loop else "Whole kernel, which has no main loop"
    _print_pairs(f"{where}: {sum(mix.counts.values()):,} instructions", counts)


def _print_breakdown(breakdown: TimeBreakdown, device: Device) -> None:
    """Prints the cost model's estimate, then how full the CUs are and what padding costs.

    A limit is a resource that can bound the kernel's time, such as memory bandwidth. The binding
    limit is the one that takes longest.
    """
    times = {limit: f"{us:7.1f} us" for limit, us in breakdown.limits_us.items()}
    times[breakdown.binding_limit] += "  <- the longest of these four, which overlap"
    times["launch and epilogue"] = f"{breakdown.overhead_us:7.1f} us"
    times["together"] = f"{breakdown.analytic_us:7.1f} us  before the fitted correction"
    _print_pairs(f"Estimate, not measured: {breakdown.estimate_us:,.1f} us", times)
    blocks_fill = counted(breakdown.blocks, "block fills", "blocks fill")
    say(
        f"{blocks_fill} the {device.cu_num} CUs to {breakdown.cu_fill:.0%}, and a CU can hold "
        f"{breakdown.blocks_per_cu} at a time.",
        indent=2,
    )
    if breakdown.padding_share > 0:
        say(
            f"Padding is {breakdown.padding_share:.0%} of the multiply-adds, and costs "
            f"{breakdown.padding_us:.1f} us.",
            indent=2,
        )
    else:
        say("The tiles need no padding.", indent=2)
