"""Translates a row into the cells that one AITER needs, and adds its CK kernels to that AITER."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from tuner.aiter import formats, guarantees, kernel_names, own_kernels
from tuner.aiter.consumer import can_build
from tuner.aiter.deploy.tables import GFX_BY_CU_NUM, HIPBLASLT, Record
from tuner.aiter.formats import Format
from tuner.aiter.install import Install, why_not_exportable
from tuner.aiter.inventory import inventory_of
from tuner.aiter.kernel_lists import KernelList, read_lists
from tuner.aiter.kernel_names import WAVES, Fields
from tuner.aiter.rows import STAGE_JOINER
from tuner.devices import ARCHITECTURES, Device, describe
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.kernels.generated import GeneratedFamily
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.row import Row

_MOE_LISTS = {"bf16": "a16w16", "fp16": "a16w16", "fp8": "a8w8", "int8": "a8w8", "fp4": "a4w4"}


class UnfitError(Exception):
    """A row cannot go into this AITER. The message is the cause."""


class Fitting:
    """Fits our rows to one table of one AITER, and tracks the kernels that its lists gain."""

    def __init__(self, install: Install, format: Format) -> None:
        self.install = install
        self.format = format
        self.file = read_lists(install, format) if format.ck_prefix else None
        self._sound: set[object] = set()

    def cells(self, row: Row) -> Record:
        """Returns the cells that name the row's kernel in AITER, apart from a CK kernel's id.

        The answer holds for every smaller size of the row's series.

        Raises:
            UnfitError: If this AITER cannot run the kernel, or a call to it could go wrong.
        """
        if row.gfx not in ARCHITECTURES:
            raise UnfitError(f"{row.gfx} is not a GPU that tune knows")
        problem, device = row.problem, describe(*row.device_key)
        taken_for = GFX_BY_CU_NUM.get(row.cu_num, row.gfx)
        if not self.install.can.keys_by_gfx and taken_for != row.gfx:
            raise UnfitError(f"this AITER would take it for a {taken_for} row")
        if self.format is formats.format_of(problem) and (
            cause := why_not_exportable(problem, device, self.install)
        ):
            raise UnfitError(cause)
        candidate = (row.is_imported and own_kernels.candidate_of(row)) or row.candidate
        if candidate.backend == own_kernels.BACKEND:
            return self._own_cells(problem, device, candidate)
        return self._ck_cells(problem, device, candidate, is_imported=row.is_imported)

    def enlist(self, row: Row, cells: Record) -> Record:
        """Adds a CK kernel to AITER's list if it is missing, and returns the cells with its id."""
        if cells.get("libtype") != "ck" or not self.file:
            return cells
        if isinstance(row.problem, Moe):
            for stage, name in enumerate((cells["kernelName1"], cells["kernelName2"]), 1):
                _enlisted(
                    self._stage_list(row.problem, row.gfx, stage),
                    kernel_names.moe_fields(name) or {},
                )
            return cells
        fields = self._gemm_fields(row.problem, describe(*row.device_key), row.candidate)
        return cells | {"kernelId": str(_enlisted(self.file.gemm_list, fields))}

    def _own_cells(self, problem: Problem, device: Device, candidate: Candidate) -> Record:
        libtype, _, name = candidate.kernel.partition(":")
        if libtype == "hipblaslt":
            index, _, version = name.partition("@")
            if not version:
                raise UnfitError("nothing says which hipBLASLt its solution is numbered by")
            cells = {"libtype": libtype, "solidx": index, "splitK": "0", "kernelName": ""}
            return cells | {HIPBLASLT: version}
        if objection := registry.objection(problem, device, candidate):
            raise UnfitError(objection)
        inventory = inventory_of(self.install, device.gfx)
        if inventory.sources(problem, candidate) is None:
            raise UnfitError("this AITER does not have its kernel")
        if unsafe := guarantees.why_unsafe(problem, candidate, self.install):
            raise UnfitError(str(unsafe))
        return inventory.cells(problem, candidate)

    def _ck_cells(
        self, problem: Problem, device: Device, candidate: Candidate, *, is_imported: bool
    ) -> Record:
        family = registry.find_family(problem, device, candidate)
        unsplit = candidate._replace(split_k=1)
        if family and (objection := family.objection(problem, device, unsplit)):
            raise UnfitError(f"its kernel is not valid: {objection}")
        if not (family and (is_imported or can_build(family, problem, unsplit))):
            raise UnfitError("AITER cannot run its kernel; tune the shape with --for aiter")
        if not self.file:
            raise UnfitError(f"this AITER has no csrc/{self.format.ck_folder}; name a whole one")
        if cause := self.install.why_ignores_ck(problem, candidate.split_k):
            raise UnfitError(f"{cause}; tune the shape with --for aiter")
        split = self._split_cell(candidate.split_k)
        if objection := family.objection(problem, device, candidate):
            raise UnfitError(f"its kernel is not valid: {objection}")
        if isinstance(problem, Moe):
            return {
                "libtype": "ck",
                "ksplit": split,
                **self._stage_cells(problem, device, candidate),
            }
        assert isinstance(problem, Gemm)
        self._require_valid_for_all_types(problem, device, candidate)
        fields, listed = self._gemm_fields(problem, device, candidate), self.file.gemm_list
        name = kernel_names.gemm_name(self.format, fields, with_waves=listed.names_waves)
        if listed.find(fields) is None and name in self._listed_names:
            raise UnfitError("AITER's list has another kernel of the same name")
        _require_known_fields(listed, fields)
        return {"libtype": "ck", "kernelName": name, "splitK": split}

    @functools.cached_property
    def _listed_names(self) -> set[str]:
        return set(self.file.names(self.format).values()) if self.file else set()

    def _split_cell(self, split_k: int) -> str:
        format = self.format
        if split_k > 1 and format.takes_bias and format.problem_type is Gemm:
            raise UnfitError("it splits K, and AITER would add a layer's bias once for each split")
        if (number := format.split.write(split_k)) is None:
            raise UnfitError("AITER splits K only by powers of two")
        return str(number)

    def _require_valid_for_all_types(
        self, problem: Gemm, device: Device, candidate: Candidate
    ) -> None:
        """Raises unless the kernel suits every type of the table, since AITER builds them all."""
        if (key := (device.gfx, problem.kind, candidate.kernel)) not in self._sound:
            for twin in self._dtype_variants(problem):
                if objection := registry.objection(twin, device, candidate):
                    types = f"{twin.dtype} with a {twin.out_dtype} result"
                    raise UnfitError(
                        f"AITER would also run its kernel on {types}, where {objection}"
                    )
            self._sound.add(key)

    def _dtype_variants(self, problem: Gemm) -> Iterator[Gemm]:
        inputs = ("int8", "fp8") if self.format.unmatched_column else (problem.dtype,)
        results = (problem.out_dtype,) if problem.scale == "none" else ("bf16", "fp16")
        return (replace(problem, dtype=i, out_dtype=o) for i in inputs for o in results)

    def _gemm_fields(self, problem: Problem, device: Device, candidate: Candidate) -> Fields:
        """Returns a kernel's fields, with its XDL repeats per wave even if its name omits them."""
        fields = kernel_names.gemm_fields(self.format, candidate.kernel)
        family = registry.find_family(problem, device, candidate)
        if not fields or not isinstance(family, GeneratedFamily):
            raise UnfitError(f"its name is not one of AITER's {self.format.name} kernels")
        if WAVES[0] in fields:
            return fields
        k = family.parameters(problem, candidate)
        return fields | dict(zip(WAVES, (k.m_repeat, k.n_repeat), strict=True))

    def _stage_cells(self, problem: Moe, device: Device, candidate: Candidate) -> Record:
        """Returns the stages' names as this AITER generates them, which differs between GPUs."""
        generated = inventory_of(self.install, device.gfx).ck_stages(problem)
        cells = dict.fromkeys(("run_1stage", "xbf16", "flat", "nt"), "0")
        for stage, name in enumerate(candidate.kernel.split(STAGE_JOINER), 1):
            fields = kernel_names.moe_fields(name)
            if not (fields and generated[stage - 1]):
                raise UnfitError("this AITER generates no such MoE kernel")
            _require_known_fields(self._stage_list(problem, device.gfx, stage), fields)
            cells[f"kernelName{stage}"] = kernel_names.moe_name(
                fields, like=generated[stage - 1][0]
            )
            cells["block_m"] = str(fields["MPerBlock"])
        return cells

    def _stage_list(self, problem: Moe, gfx: str, stage: int) -> KernelList:
        types = _MOE_LISTS[problem.weight_dtype]
        is_block = types == "a8w8" and problem.scale == "block"
        scaling = "_blockscale" if is_block else ""
        name = f"{types}_gemm{stage}{scaling}_kernels_list"
        lists = self.file.lists if self.file else {}
        if not (found := lists.get(f"{name}_{gfx}") or lists.get(name)):
            raise UnfitError(f"this AITER has no {name}")
        return found


def _require_known_fields(listed: KernelList, fields: Fields) -> None:
    if unknown := [name for name in listed.parameters if name not in fields]:
        raise UnfitError(f"this AITER's list has a field that we do not know, {unknown[0]}")


def _enlisted(listed: KernelList, fields: Fields) -> int:
    """Returns a kernel's id in AITER's list, after adding the kernel if it is missing."""
    number = listed.find(fields)
    return listed.add(fields) if number is None else number
