"""Too slow for CI: do random points of a generated space compile and give right results?"""

import collections
import random

import click

from tests import rig
from tuner.devices import parse_target
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.space import Space
from tuner.measure.trial import Status
from tuner.ops import OPS

MIN_COMPILING = 0.9


def draw(family, problems, device, generator):
    """A random kernel of the whole space, on one of the shapes that it can run."""
    while True:
        problem = generator.choice(problems)
        kernels, _ = family.kernels(problem, device, Space())
        (kernel,) = kernels[[generator.randrange(len(kernels))]].records()
        splits = generator.choice([1, *family.default_axes.get("split_k", ())[:4]])
        candidate = Candidate(family.backend, family.names(problem).format(kernel), splits)
        if not family.why_invalid(problem, device, candidate):
            return problem, candidate


@click.command()
@click.argument("op", type=click.Choice(list(OPS)))
@click.argument("shapes", nargs=-1, required=True)
@click.option("--count", default=10, help="Candidates for each family.")
@click.option("--backend", default="ck")
@click.option("--family", "title", default="", help="Only families whose title holds this.")
@click.option("--target", default="mi300x")
@click.option("--seed", default=0)
@click.option("--jobs", default=1)
def sweep(op, shapes, count, backend, title, target, seed, jobs):
    """Each of SHAPES is like M=70,N=200,K=4096,dtype=int8."""
    rig.prepare_environment()
    device, generator = parse_target(target), random.Random(seed)
    served = collections.defaultdict(list)
    for shape in shapes:
        cells = dict(pair.split("=") for pair in shape.split(","))
        whole = OPS[op].from_cells(cells, shape).lookup_shape(device)
        for owner in registry.families_for(whole, device, [backend]):
            stages = [stage for plan in owner.stage_plans(whole, device, Space()) for stage in plan]
            for problem in stages or [whole]:
                for family in (
                    registry.families_for(problem, device, [backend]) if stages else [owner]
                ):
                    served[family].append(problem)
    all_well = True
    for family in (family for family in served if title in family.title):
        cases = [draw(family, served[family], device, generator) for _ in range(count)]
        built, statuses = rig.build_all(cases, device, jobs), []
        for problem, candidate in cases:
            verdict = rig.check(built[problem, candidate], device)
            statuses.append(verdict.status)
            click.echo(f"{verdict.status}: {problem}: {candidate} {verdict.detail}")
        compiled, right = count - statuses.count(Status.NOT_BUILT), statuses.count(Status.PASSED)
        click.echo(f"{family.title}: {compiled} of {count} compile, and {right} are right")
        all_well &= right == compiled >= MIN_COMPILING * count
    raise SystemExit(0 if all_well else 1)


if __name__ == "__main__":
    sweep()
