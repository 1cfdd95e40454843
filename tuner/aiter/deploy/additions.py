"""Describes what an export adds to an AITER table, and checks that it fits the AITER at hand."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tuner.aiter.deploy import sources, tables
from tuner.aiter.deploy.modules import ModuleBuild, ModuleSpec
from tuner.aiter.deploy.overlay import AiterSetup
from tuner.aiter.deploy.tables import Record
from tuner.export.deploy import DeployError, Note, digest

ROWS = "rows"
"""The folder of an export that holds our rows, with one file for each table."""
_RETUNE = "run `tune nightly` or tune again beside this AITER, and export again"


class SeriesNeeds(NamedTuple):
    """What our rows for one layer on one GPU rely on."""

    raced_against: str
    """The hash of AITER's rows for the layer, or empty if it had none."""
    hipblaslt: str
    """The hipBLASLt version for which the rows' solution indices are valid, if they have any."""
    kernels: dict[str, list[str]]
    """The names of the rows' kernels, by the module that must hold them."""


class MergedTable(NamedTuple):
    text: str
    builds: list[ModuleBuild]
    """The modules that must replace AITER's own."""


@dataclass(frozen=True)
class Addition:
    """The manifest's description of one table."""

    stem: str
    variable: str
    key: list[str]
    series: list[str]
    """The key columns that identify a layer on a GPU, which leaves out the size."""
    sources: dict[str, dict[str, str]]
    """For each gfx, the hash of each file or folder of AITER's that runs the table's rows."""
    needs: dict[str, SeriesNeeds]
    """What each layer's rows rely on, keyed by `tables.series_name`."""
    modules: dict[str, ModuleSpec]
    lists: dict[str, str]
    """The text of the table's kernel list, by its path, if our rows add kernels to it."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Addition":
        needs = {name: SeriesNeeds(*values) for name, values in fields["needs"].items()}
        modules = {name: ModuleSpec(*values) for name, values in fields["modules"].items()}
        return replace(cls(**fields), needs=needs, modules=modules)

    def merge(self, export: Path, aiter: AiterSetup, note: Note) -> MergedTable | None:
        """Returns the table that AITER loads today, with our rows for this GPU over it.

        Returns None if no row of ours is left. It calls `note` for each layer that it leaves out.

        Raises:
            DeployError: If the table does not fit this AITER.
        """
        file = export / ROWS / f"{self.stem}.csv"
        ours = tables.read_records([file], self.key)
        ours = {key: record for key, record in ours.items() if tables.is_for(record, aiter.gpu)}
        if not ours or aiter.gpu.gfx not in self.sources:
            return None
        self._require_same_sources(aiter)
        loaded = tables.loaded_files(aiter.root, self.stem, self.variable, aiter.environment)
        records = tables.read_records(loaded, self.key)
        names = {tables.series_name(record, self.series) for record in ours.values()}
        fitting = self._fitting_series(sorted(names), list(records.values()), note)
        if not fitting:
            return None
        for key, record in ours.items():
            if tables.series_name(record, self.series) in fitting:
                records[key] = record
        columns = tables.header_of(file)
        if "gfx" in self.key:  # earlier releases refuse extra columns
            columns += [name for path in loaded for name in tables.header_of(path)]
        columns = list(dict.fromkeys(columns))
        builds = self._builds(aiter, fitting, list(records.values()), columns)
        return MergedTable(tables.render(records.values(), columns), builds)

    def _require_same_sources(self, aiter: AiterSetup) -> None:
        for name, expected in self.sources[aiter.gpu.gfx].items():
            if sources.source_hash(aiter.root, name) != expected:
                raise DeployError(f"AITER's {name} has changed since the export; {_RETUNE}")
        if self.variable not in (aiter.root / "aiter/jit/core.py").read_text(encoding="utf-8"):
            raise DeployError(f"this AITER does not read {self.variable}")

    def _fitting_series(self, names: list[str], present: list[Record], note: Note) -> set[str]:
        """Returns the layers for which AITER's rows and hipBLASLt are as they were at the export.

        Each other layer gets a note, and is left out.
        """
        hashes = tables.series_hashes(present, self.key, self.series)
        fitting = set()
        for name in names:
            needs = self.needs[name]
            if hashes.get(name, "") != needs.raced_against:
                cause = f"AITER's rows for it, or your own, have changed; {_RETUNE}"
            elif needs.hipblaslt and needs.hipblaslt != sources.hipblaslt_version():
                cause = f"another hipBLASLt numbered its solutions; {_RETUNE}"
            else:
                fitting.add(name)
                continue
            note(f"left out the layer {name} of {self.stem}.csv: {cause}")
        return fitting

    def _builds(
        self, aiter: AiterSetup, series: set[str], records: list[Record], columns: list[str]
    ) -> list[ModuleBuild]:
        kernels = defaultdict(set)
        for name in series:
            for module, names in self.needs[name].kernels.items():
                kernels[module].update(names)
        builds = []
        for module, wanted in sorted(kernels.items()):
            spec = self.modules[module]
            # AITER 0.1.7's code generators would treat assembly rows and other GPUs' rows as this
            # GPU's CK rows, so those are filtered out.
            rows = [
                record
                for record in records
                if spec.libtype and record["libtype"] == spec.libtype
                if tables.is_for(record, aiter.gpu)
            ]
            deciding = ["kernelName"] if spec.picks_by_name else [*self.key, "kernelId"]
            chosen = [tables.key_of(record, deciding) for record in rows]
            inputs = digest(
                sorted(set(chosen)) if spec.picks_by_name else chosen, self.sources[aiter.gpu.gfx]
            )
            table = {self.variable: tables.render(rows, columns)} if rows else {}
            builds.append(ModuleBuild(aiter, spec, sorted(wanted), self.lists, table, inputs))
        builds = [build for build in builds if build.is_needed]
        if builds and "aiter_" in aiter.stock_modules:
            raise DeployError(
                "this AITER is prebuilt as one aiter_.so, in which no module can be replaced; "
                "use a later AITER, or one that was built without PREBUILD_KERNELS"
            )
        return builds
