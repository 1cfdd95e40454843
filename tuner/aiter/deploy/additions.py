"""Merges an export's rows into one of AITER's tables on the server, for `apply.sh` and `build.sh`.

Our rows were timed against one version of AITER, and the server may have another. The export's
manifest therefore has an `Addition` for each table, with hashes of what the rows rely on. If
AITER's sources have changed since the export, none of our rows for the table are added. If only
AITER's rows for one series have changed, our rows for that series are left out. A series is the
rows of one layer on one GPU, which differ only in M or in the token count.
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
    """What our rows for one series rely on."""

    raced_against: str
    """The hash of AITER's rows for the series at export time, or "" if AITER had none."""
    hipblaslt: str
    """The hipBLASLt version whose solution indices our rows use, or "" if they use none."""
    kernels: dict[str, list[str]]
    """Our rows' kernel names, by the module (a compiled `.so` of AITER's) that must hold them."""


class MergedTable(NamedTuple):
    """The CSV text of AITER's rows merged with our rows, and the modules that the rows need."""

    text: str
    builds: list[ModuleBuild]
    """The modules that we must build, because AITER's prebuilt ones cannot run our rows."""


@dataclass(frozen=True)
class Addition:
    """Describes what an export adds to one of AITER's tables, and what those rows rely on."""

    stem: str
    """The table's file name without `.csv`."""
    variable: str
    """The environment variable that tells AITER which files to load for the table."""
    key: list[str]
    """The columns that identify a row."""
    series: list[str]
    """The columns that identify a series. M or the token count is not among them."""
    sources: dict[str, dict[str, str]]
    """For each gfx, the hashes of AITER's source files and folders that run the table's kernels."""
    needs: dict[str, SeriesNeeds]
    """What each series relies on. A series is named by its cells in the `series` columns."""
    modules: dict[str, ModuleSpec]
    """How AITER builds each module that our rows need, by the module's name."""
    lists: dict[str, str]
    """The new text of each source file in which AITER lists the kernels to compile, by its path.
    This is empty if AITER already lists all of our kernels."""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Addition":
        needs = {name: SeriesNeeds(*values) for name, values in fields["needs"].items()}
        modules = {name: ModuleSpec(*values) for name, values in fields["modules"].items()}
        return replace(cls(**fields), needs=needs, modules=modules)

    def merge(self, export: Path, aiter: AiterSetup, note: Note) -> MergedTable | None:
        """Returns AITER's current table with our rows for this GPU, or None if none of ours remain.

        A row of ours replaces AITER's row with the same key. `note` is called with a message for
        each series that is left out.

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
        aiter_rows = tables.read_records(aiter_files, self.key)
        our_series = {tables.series_name(row, self.series) for row in our_rows.values()}
        usable_series = self._unchanged_series(sorted(our_series), list(aiter_rows.values()), note)
        if not usable_series:
            return None
        merged = dict(aiter_rows)
        for key, row in our_rows.items():
            if tables.series_name(row, self.series) in usable_series:
                merged[key] = row

        columns = tables.header_of(file)
        # Old releases of AITER refuse extra columns. They are recognised by a key without `gfx`.
        accepts_extra_columns = "gfx" in self.key
        if accepts_extra_columns:
            for path in aiter_files:
                columns += tables.header_of(path)
        columns = list(dict.fromkeys(columns))
        builds = self._modules_to_build(aiter, usable_series, list(merged.values()), columns)
        return MergedTable(tables.render(merged.values(), columns), builds)

    def _require_same_sources(self, aiter: AiterSetup) -> None:
        """Raises `DeployError` if AITER's sources have changed, or it would not read our table."""
        for name, expected in self.sources[aiter.gpu.gfx].items():
            if sources.source_hash(aiter.root, name) != expected:
                raise DeployError(f"AITER's {name} has changed since the export; {_RETUNE}")
        if self.variable not in (aiter.root / "aiter/jit/core.py").read_text(encoding="utf-8"):
            raise DeployError(f"this AITER does not read {self.variable}")

    def _unchanged_series(self, names: list[str], aiter_rows: list[Record], note: Note) -> set[str]:
        """Returns the series for which AITER's rows and hipBLASLt are as they were at the export.

        Each other series in `names` gets a note, and is left out.
        """
        hashes = tables.series_hashes(aiter_rows, self.key, self.series)
        unchanged = set()
        for name in names:
            needs = self.needs[name]
            if hashes.get(name, "") != needs.raced_against:
                cause = f"the rows that AITER loads for this layer have changed; {_RETUNE}"
            elif needs.hipblaslt and needs.hipblaslt != sources.hipblaslt_version():
                cause = f"its solution indices are for another hipBLASLt version; {_RETUNE}"
            else:
                unchanged.add(name)
                continue
            note(f"left out the layer {name} of {self.stem}.csv: {cause}")
        return unchanged

    def _modules_to_build(
        self, aiter: AiterSetup, our_series: set[str], merged: list[Record], columns: list[str]
    ) -> list[ModuleBuild]:
        """Returns the modules that we must build, because no prebuilt one can run `our_series`."""
        kernels_by_module = defaultdict(set)
        for series_name in our_series:
            for module, kernels in self.needs[series_name].kernels.items():
                kernels_by_module[module].update(kernels)
        builds = []
        for module, wanted in sorted(kernels_by_module.items()):
            spec = self.modules[module]
            rows = _rows_for_module(spec, merged, aiter)
            if spec.picks_by_name:  # AITER passes the kernel's name to the module at each call
                compiled_in = sorted({tables.key_of(row, ["kernelName"]) for row in rows})
            else:  # the map from each shape to its kernel is compiled into the module
                compiled_in = [tables.key_of(row, [*self.key, "kernelId"]) for row in rows]
            # An earlier build of the module is reused only if this hash is the same.
            inputs_hash = digest(compiled_in, self.sources[aiter.gpu.gfx])
            table = {self.variable: tables.render(rows, columns)} if rows else {}
            builds.append(ModuleBuild(aiter, spec, sorted(wanted), self.lists, table, inputs_hash))
        builds = [build for build in builds if build.is_needed]
        if builds and "aiter_" in aiter.stock_modules:
            raise DeployError(
                "this AITER is prebuilt as one aiter_.so, in which no module can be replaced; "
                "use a later AITER, or one that was built without PREBUILD_KERNELS"
            )
        return builds


def _rows_for_module(spec: ModuleSpec, merged: list[Record], aiter: AiterSetup) -> list[Record]:
    """Returns the rows to give to the script that generates a module's C++.

    The script gets only this GPU's rows of the module's `libtype`, such as `ck`. Given the whole
    table, AITER 0.1.7 would treat assembly rows and other GPUs' rows as this GPU's CK rows.
    """
    if not spec.libtype:  # the script reads no table
        return []
    same_libtype = [row for row in merged if row["libtype"] == spec.libtype]
    return [row for row in same_libtype if tables.is_for(row, aiter.gpu)]
