"""Merges an export's rows into one of AITER's tables on the server, for `apply.sh` and `build.sh`.

The export's manifest has an `Addition` for each table, which records the AITER that our rows were
timed against. If AITER's sources have changed since, none of our rows for the table are added. If
only AITER's rows for one series have changed, our rows for that series are left out. A series, also
called a layer here, is the rows of one layer on one GPU, which differ only in M or the token count.
A module is one of AITER's compiled libraries, which must contain the kernels that the rows name.
"""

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
    """The hash of AITER's rows for the layer at the time of the export. Empty if it had none."""
    hipblaslt: str
    """The hipBLASLt version for which the rows' solution indices are valid, if they have any."""
    kernels: dict[str, list[str]]
    """The names of the rows' kernels, by the module that must hold them."""


class MergedTable(NamedTuple):
    """The CSV text of AITER's rows merged with our rows, and the modules that the rows need."""

    text: str
    builds: list[ModuleBuild]
    """The modules that we must build, because AITER's prebuilt ones cannot run our rows."""


@dataclass(frozen=True)
class Addition:
    """The manifest's description of one table."""

    stem: str
    """The table's file name without `.csv`."""
    variable: str
    """The environment variable that tells AITER which files to load for the table."""
    key: list[str]
    """The columns that identify a row."""
    series: list[str]
    """The key columns that identify a layer on a GPU. M or the token count is not among them."""
    sources: dict[str, dict[str, str]]
    """For each gfx, the hash of each file or folder of AITER's that runs the table's rows."""
    needs: dict[str, SeriesNeeds]
    """What each layer's rows rely on, keyed by `tables.series_name`."""
    modules: dict[str, ModuleSpec]
    lists: dict[str, str]
    """The new text of AITER's kernel list for the table, by path. Empty if no kernel is added."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Addition":
        needs = {name: SeriesNeeds(*values) for name, values in fields["needs"].items()}
        modules = {name: ModuleSpec(*values) for name, values in fields["modules"].items()}
        return replace(cls(**fields), needs=needs, modules=modules)

    def merge(self, export: Path, aiter: AiterSetup, note: Note) -> MergedTable | None:
        """Returns AITER's current table with our rows for this GPU. Our row wins a shared key.

        Calls `note` for each layer that is left out, and returns None if none of our rows remain.

        Raises:
            DeployError: If the table cannot be used with this AITER.
        """
        file = export / ROWS / f"{self.stem}.csv"
        exported = tables.read_records([file], self.key)
        our_rows = {key: row for key, row in exported.items() if tables.is_for(row, aiter.gpu)}
        if not our_rows or aiter.gpu.gfx not in self.sources:
            return None
        self._require_same_sources(aiter)
        aiter_files = tables.loaded_files(aiter.root, self.stem, self.variable, aiter.environment)
        records = tables.read_records(aiter_files, self.key)
        our_series = {tables.series_name(record, self.series) for record in our_rows.values()}
        usable_series = self._unchanged_series(sorted(our_series), list(records.values()), note)
        if not usable_series:
            return None
        for key, record in our_rows.items():
            if tables.series_name(record, self.series) in usable_series:
                records[key] = record
        columns = tables.header_of(file)
        # Keep any other columns of AITER's files, but only for a release whose key has `gfx`. Older
        # releases refuse extra columns.
        if "gfx" in self.key:
            for path in aiter_files:
                columns += tables.header_of(path)
        columns = list(dict.fromkeys(columns))
        builds = self._builds(aiter, usable_series, list(records.values()), columns)
        return MergedTable(tables.render(records.values(), columns), builds)

    def _require_same_sources(self, aiter: AiterSetup) -> None:
        for name, expected in self.sources[aiter.gpu.gfx].items():
            if sources.source_hash(aiter.root, name) != expected:
                raise DeployError(f"AITER's {name} has changed since the export; {_RETUNE}")
        if self.variable not in (aiter.root / "aiter/jit/core.py").read_text(encoding="utf-8"):
            raise DeployError(f"this AITER does not read {self.variable}")

    def _unchanged_series(self, names: list[str], aiter_rows: list[Record], note: Note) -> set[str]:
        """Returns the layers for which AITER's rows and hipBLASLt are as they were at the export.

        Each other layer gets a note, and is left out.
        """
        hashes = tables.series_hashes(aiter_rows, self.key, self.series)
        unchanged = set()
        for name in names:
            needs = self.needs[name]
            if hashes.get(name, "") != needs.raced_against:
                cause = f"AITER's rows for it, or your own, have changed; {_RETUNE}"
            elif needs.hipblaslt and needs.hipblaslt != sources.hipblaslt_version():
                cause = f"its solution indices are for another hipBLASLt version; {_RETUNE}"
            else:
                unchanged.add(name)
                continue
            note(f"left out the layer {name} of {self.stem}.csv: {cause}")
        return unchanged

    def _builds(
        self, aiter: AiterSetup, series: set[str], records: list[Record], columns: list[str]
    ) -> list[ModuleBuild]:
        """Returns the modules that must be built for our `series`, given the merged `records`."""
        kernels = defaultdict(set)
        for name in series:
            for module, names in self.needs[name].kernels.items():
                kernels[module].update(names)
        builds = []
        for module, wanted in sorted(kernels.items()):
            spec = self.modules[module]
            # A module's code generator gets only this GPU's rows of the module's `libtype`. AITER
            # 0.1.7 would otherwise treat assembly rows and other GPUs' rows as this GPU's CK rows.
            rows = []
            if spec.libtype:  # without a `libtype`, the generator reads no table
                same_libtype = [record for record in records if record["libtype"] == spec.libtype]
                rows = [record for record in same_libtype if tables.is_for(record, aiter.gpu)]
            # `inputs` hashes what the module is built from, to tell whether a build can be reused.
            if spec.picks_by_name:  # the module depends only on which kernels the rows name
                compiled_in = sorted({tables.key_of(record, ["kernelName"]) for record in rows})
            else:  # the module also has the map from each shape to its kernel
                compiled_in = [tables.key_of(record, [*self.key, "kernelId"]) for record in rows]
            inputs = digest(compiled_in, self.sources[aiter.gpu.gfx])
            table = {self.variable: tables.render(rows, columns)} if rows else {}
            builds.append(ModuleBuild(aiter, spec, sorted(wanted), self.lists, table, inputs))
        builds = [build for build in builds if build.is_needed]
        if builds and "aiter_" in aiter.stock_modules:
            raise DeployError(
                "this AITER is prebuilt as one aiter_.so, in which no module can be replaced; "
                "use a later AITER, or one that was built without PREBUILD_KERNELS"
            )
        return builds
