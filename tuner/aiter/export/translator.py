"""Translates one of our rows into the CSV cells that make one install of AITER run its kernel.

`plan.py` calls `RowTranslator.cells` for each row that it might export. That method returns the
cells, or raises `UnfitError` to say why this AITER cannot safely run the row.

A row's kernel is either one that AITER ships, or a CK kernel that we tuned. AITER builds only the
CK kernels in its kernel lists, which are Python dicts whose entries have fields such as
`MPerBlock`. So `plan.py` calls `RowTranslator.add_missing_kernel` for each exported row, to add a
missing kernel.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tuner.aiter import formats, guarantees, kernel_names, own_kernels
from tuner.aiter.consumer import can_build
from tuner.aiter.deploy.tables import GFX_BY_CU_NUM, HIPBLASLT, Record
from tuner.aiter.formats import Format
from tuner.aiter.install import Install, why_not_exportable
from tuner.aiter.inventory import inventory_of
from tuner.aiter.kernel_lists import KernelList, read_lists
from tuner.aiter.kernel_names import REPEATS, Fields
from tuner.aiter.rows import STAGE_JOINER
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.kernels.generated import GeneratedFamily
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.row import Row

# Maps the weights' type to the start of the name of AITER's list of CK MoE stages for that type.
_MOE_LIST_PREFIXES = {
    "bf16": "a16w16",
    "fp16": "a16w16",
    "fp8": "a8w8",
    "int8": "a8w8",
    "fp4": "a4w4",
}


class UnfitError(Exception):
    """A row cannot go into this AITER. The message gives the cause, and calls the row "it"."""


class RowTranslator:
    """Translates our rows for one table of one AITER, and tracks the kernels added to its lists."""

    def __init__(self, install: Install, format: Format) -> None:
        self.install = install
        self.format = format
        self.lists_file = read_lists(install, format) if format.ck_prefix else None
        """AITER's file with the table's kernel lists, or None if there is no such file."""
        self._valid_for_all_types: set[object] = set()
        """The kernels that have passed `_require_valid_for_all_types`."""

    def cells(self, row: Row) -> Record:
        """Returns the cells that name the row's kernel in AITER, apart from a CK kernel's id.

        The same cells are valid for the same layer at every smaller M or token count.

        Raises:
            UnfitError: If this AITER cannot run the kernel, or a call to it could go wrong.
        """
        if row.gfx not in ARCHITECTURES:
            raise UnfitError(f"{row.gfx} is not a GPU that tune knows")
        problem, device = row.problem, describe(*row.device_key)
        # A table without a `gfx` column tells GPUs apart only by their count of CUs.
        inferred_gfx = GFX_BY_CU_NUM.get(row.cu_num, row.gfx)
        if not self.install.capabilities.keys_by_gfx and inferred_gfx != row.gfx:
            raise UnfitError(f"this AITER would take it for a {inferred_gfx} row")
        # `why_not_exportable` applies the limits of the table that the problem belongs in. That is
        # nearly always this table. The exception is a row with B = 1 from AITER's batched table.
        # Its problem is a plain GEMM, and the plain table's limits do not apply to it.
        if self.format is formats.format_of(problem):
            cause = why_not_exportable(problem, device, self.install)
            if cause:
                raise UnfitError(cause)
        candidate = row.candidate
        if row.is_imported:  # it comes from AITER's tables, and names its kernel in AITER's way
            candidate = own_kernels.candidate_of(row) or row.candidate
        if candidate.backend == own_kernels.BACKEND:
            return self._shipped_kernel_cells(problem, device, candidate)
        return self._ck_cells(problem, device, candidate, is_imported=row.is_imported)

    def add_missing_kernel(self, row: Row, cells: Record) -> Record:
        """Adds a CK kernel to AITER's list if it is missing, and returns the cells with its id."""
        if cells.get("libtype") != "ck" or not self.lists_file:
            return cells
        if isinstance(row.problem, Moe):
            for stage, name in enumerate((cells["kernelName1"], cells["kernelName2"]), 1):
                stage_list = self._stage_list(row.problem, row.gfx, stage)
                _find_or_add(stage_list, kernel_names.moe_fields(name) or {})
            return cells  # a MoE row has no id, because it selects its stages by name
        fields = self._gemm_fields(row.problem, describe(*row.device_key), row.candidate)
        return cells | {"kernelId": str(_find_or_add(self.lists_file.gemm_list, fields))}

    def _shipped_kernel_cells(
        self, problem: Problem, device: Device, candidate: Candidate
    ) -> Record:
        """Returns the cells for a kernel that AITER ships, or for a solution of hipBLASLt."""
        libtype, _, name = candidate.kernel.partition(":")
        if libtype == "hipblaslt":  # the kernel is `hipblaslt:INDEX@VERSION`
            index, _, version = name.partition("@")
            if not version:
                raise UnfitError("it does not say which hipBLASLt version its solution is from")
            cells = {"libtype": libtype, "solidx": index, "splitK": "0", "kernelName": ""}
            return cells | {HIPBLASLT: version}
        if why_invalid := registry.why_invalid(problem, device, candidate):
            raise UnfitError(why_invalid)
        inventory = inventory_of(self.install, device.gfx)
        files_that_list_it = inventory.sources(problem, candidate)
        if files_that_list_it is None:
            raise UnfitError("this AITER does not have its kernel")
        if unsafe := guarantees.why_unsafe(problem, candidate, self.install):
            raise UnfitError(str(unsafe))
        return inventory.cells(problem, candidate)

    def _ck_cells(
        self, problem: Problem, device: Device, candidate: Candidate, *, is_imported: bool
    ) -> Record:
        """Returns the cells for a CK kernel, after checking that AITER can build and run it."""
        family = registry.find_family(problem, device, candidate)
        # A split of K may break both AITER's limits and the kernel's own rules, and AITER's limit
        # is the cause to report. So check the kernel without its split first, and with it last.
        unsplit = candidate._replace(split_k=1)
        if family:
            _require_valid(family, problem, device, unsplit)
        # An imported row's kernel comes from AITER's own table, so AITER can build it.
        if not (family and (is_imported or can_build(family, problem, unsplit))):
            raise UnfitError("AITER cannot run its kernel; tune the shape with --for aiter")
        if not self.lists_file:
            raise UnfitError(
                f"this AITER has no csrc/{self.format.ck_folder}; "
                "give --aiter a complete checkout or install"
            )
        if cause := self.install.why_ignores_ck(problem, candidate.split_k):
            raise UnfitError(f"{cause}; tune the shape with --for aiter")
        split = self._split_cell(candidate.split_k)
        _require_valid(family, problem, device, candidate)
        if isinstance(problem, Moe):
            stage_cells = self._stage_cells(problem, device, candidate)
            return {"libtype": "ck", "ksplit": split, **stage_cells}
        assert isinstance(problem, Gemm)
        self._require_valid_for_all_types(problem, device, candidate)
        fields, gemm_list = self._gemm_fields(problem, device, candidate), self.lists_file.gemm_list
        name = kernel_names.gemm_name(self.format, fields, with_repeats=gemm_list.name_has_repeats)
        # A name may omit some fields, so two different kernels can have the same name.
        if gemm_list.find(fields) is None and name in self._listed_names:
            raise UnfitError("AITER's list has another kernel of the same name")
        _require_known_fields(gemm_list, fields)
        return {"libtype": "ck", "kernelName": name, "splitK": split}

    @functools.cached_property
    def _listed_names(self) -> set[str]:
        return set(self.lists_file.names(self.format).values()) if self.lists_file else set()

    def _split_cell(self, split_k: int) -> str:
        """Returns the count of K splits as this table writes it, which may be as a log2."""
        format = self.format
        if split_k > 1 and format.takes_bias and format.problem_type is Gemm:
            raise UnfitError("it splits K, and AITER would add a layer's bias once for each split")
        number = format.split.write(split_k)
        if number is None:
            raise UnfitError("AITER splits K only by powers of two")
        return str(number)

    def _require_valid_for_all_types(
        self, problem: Gemm, device: Device, candidate: Candidate
    ) -> None:
        """Raises unless the kernel is valid for every type that AITER would use its row for.

        AITER compiles the kernel for all of those types, even if the server calls only one.
        """
        key = (device.gfx, problem.kind, candidate.kernel)
        if key in self._valid_for_all_types:
            return
        for variant in self._dtype_variants(problem):
            if why_invalid := registry.why_invalid(variant, device, candidate):
                types = f"{variant.dtype} with a {variant.out_dtype} result"
                raise UnfitError(f"AITER would also run its kernel on {types}, where {why_invalid}")
        self._valid_for_all_types.add(key)

    def _dtype_variants(self, problem: Gemm) -> Iterator[Gemm]:
        """Yields the problem with each pair of input and result types that shares its row."""
        # AITER's lookup in the rowwise table ignores the input type, so int8 and fp8 share a row.
        ignores_input_type = bool(self.format.unmatched_column)
        dtypes = ("int8", "fp8") if ignores_input_type else (problem.dtype,)
        # A quantised table has no column for the result's type, so bf16 and fp16 share a row.
        out_dtypes = (problem.out_dtype,) if problem.scale == "none" else ("bf16", "fp16")
        for dtype in dtypes:
            for out_dtype in out_dtypes:
                yield replace(problem, dtype=dtype, out_dtype=out_dtype)

    def _gemm_fields(self, problem: Problem, device: Device, candidate: Candidate) -> Fields:
        """Returns the fields of a GEMM kernel's entry in AITER's list.

        Most fields are parsed from the kernel's name. Some names omit the two `REPEATS` fields,
        which say how often a wave repeats the matrix instruction along M and N. An entry needs
        those two, so they are then taken from the parameters that the kernel's family derives.
        """
        fields = kernel_names.gemm_fields(self.format, candidate.kernel)
        family = registry.find_family(problem, device, candidate)
        if not fields or not isinstance(family, GeneratedFamily):
            raise UnfitError(f"its name is not one of AITER's {self.format.name} kernels")
        if REPEATS[0] in fields:
            return fields
        parameters = family.parameters(problem, candidate)
        return fields | dict(zip(REPEATS, (parameters.m_repeat, parameters.n_repeat), strict=True))

    def _stage_cells(self, problem: Moe, device: Device, candidate: Candidate) -> Record:
        """Returns the cells for a MoE layer that runs a CK kernel for each of its two GEMMs.

        AITER's name for a stage differs between GPUs. So each name is made by putting our tile
        into a name that this AITER generates for the same layer and GPU.
        """
        names_by_stage = inventory_of(self.install, device.gfx).ck_stages(problem)
        # These options of a MoE row are all off: three for one-stage kernels, and `nt` for
        # non-temporal loads.
        cells = dict.fromkeys(("run_1stage", "xbf16", "flat", "nt"), "0")
        for stage, name in enumerate(candidate.kernel.split(STAGE_JOINER), 1):
            fields = kernel_names.moe_fields(name)
            aiters_names = names_by_stage[stage - 1]
            if not (fields and aiters_names):
                raise UnfitError("this AITER generates no such MoE kernel")
            _require_known_fields(self._stage_list(problem, device.gfx, stage), fields)
            cells[f"kernelName{stage}"] = kernel_names.moe_name(fields, like=aiters_names[0])
            cells["block_m"] = str(fields["MPerBlock"])
        return cells

    def _stage_list(self, problem: Moe, gfx: str, stage: int) -> KernelList:
        """Returns AITER's list for one stage, such as `a8w8_gemm1_kernels_list_gfx950`."""
        types = _MOE_LIST_PREFIXES[problem.weight_dtype]
        is_block = types == "a8w8" and problem.scale == "block"
        scaling = "_blockscale" if is_block else ""
        name = f"{types}_gemm{stage}{scaling}_kernels_list"
        lists = self.lists_file.lists if self.lists_file else {}
        stage_list = lists.get(f"{name}_{gfx}") or lists.get(name)
        if not stage_list:
            raise UnfitError(f"this AITER has no {name}")
        return stage_list


def _require_valid(
    family: Family[Any], problem: Problem, device: Device, candidate: Candidate
) -> None:
    """Raises if the candidate breaks one of its family's rules for this shape."""
    if why_invalid := family.why_invalid(problem, device, candidate):
        raise UnfitError(f"its kernel is not valid: {why_invalid}")


def _require_known_fields(listed: KernelList, fields: Fields) -> None:
    """Raises unless `fields` has a value for every field of an entry in AITER's list."""
    if unknown := [name for name in listed.parameters if name not in fields]:
        raise UnfitError(f"this AITER's list has a field that we do not know, {unknown[0]}")


def _find_or_add(listed: KernelList, fields: Fields) -> int:
    """Returns a kernel's id in AITER's list, after adding the kernel if it is missing."""
    kernel_id = listed.find(fields)
    return listed.add(fields) if kernel_id is None else kernel_id
