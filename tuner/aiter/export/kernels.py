"""Finds a row's kernel in an AITER's lists, or adds it to them."""

import re

from tuner.aiter import formats, kernel_names
from tuner.aiter.export.shipped import Layout, Record
from tuner.aiter.install import Install
from tuner.aiter.kernel_lists import KernelList, read_lists
from tuner.aiter.kernel_names import WAVES, Fields
from tuner.aiter.rows import STAGE_JOINER, format_of_kernel, record_of
from tuner.devices import ARCHITECTURES, describe
from tuner.kernels import registry
from tuner.kernels.generated import GeneratedFamily
from tuner.ops.moe import Moe
from tuner.tables.row import Row

# The backends whose rows an AITER without a `libtype` column can run.
_WITHOUT_LIBTYPE = {formats.PRESHUFFLE: {"asm"}, formats.A4W4: {"asm"}, formats.MOE: {"asm"}}
_OLD_BF16_BACKENDS = {"hipblaslt", "asm", "skinny", "torch", "triton"}
_MOE_LISTS = {"bf16": "a16w16", "fp16": "a16w16", "fp8": "a8w8", "int8": "a8w8", "int4": "a8w4"}


class UnfitError(Exception):
    """Why this AITER cannot run a row."""


class Kernels:
    def __init__(self, install: Install, layout: Layout) -> None:
        self._format = layout.format
        self._layout = layout
        self._honours_split = install.honours_split(layout.format)
        self.file = read_lists(install, layout.format) if layout.format.ck_prefix else None
        self._placed: dict[tuple[str, str], Record] = {}

    def require_runnable(self, row: Row) -> None:
        if not row.is_imported:
            self._require_exportable(row)
        split_k, backend = row.candidate.split_k, row["backend"]
        if backend == "ck" and split_k > 1 and not self._honours_split:
            raise UnfitError("this AITER would run its kernel without the split")
        if self._format.split_of(backend).write(split_k) is None:
            raise UnfitError("AITER splits K only by powers of two")
        if foreign := set(backend.split(STAGE_JOINER)) - {"ck"} - self._foreign_backends(backend):
            raise UnfitError(f"this AITER has no {min(foreign)} kernels in {self._format.name}")

    def spelt(self, row: Row) -> Record:
        """The row in AITER's terms. Old block-scale names lack a part that newer ones have."""
        record = record_of(row, self._format)
        if self._format is formats.BLOCKSCALE and self.file and not self.file.gemm_list.names_waves:
            fields = kernel_names.gemm_fields(self._format, row["kernelName"])
            name = fields and kernel_names.gemm_name(self._format, fields, with_waves=False)
            record["kernelName"] = name or row["kernelName"]
        return record

    def record(self, row: Row) -> Record:
        """With its id in this AITER, its kernel put on the list if it was not."""
        record = self.spelt(row)
        if self._format is formats.MOE:
            flags = {name: record[name] or "0" for name in ("run_1stage", "xbf16", "flat")}
            return record | flags | self._place_stages(row)
        if row["backend"] != "ck" or (row.is_imported and not self.file):
            return record
        if (key := (row["kernelName"], row["kernelId"])) not in self._placed:
            self._placed[key] = self._place_gemm(row)
        return record | self._placed[key]

    def with_safe_id(self, record: Record) -> Record:
        """Old generators look up an assembly row's id too, and fail on one just past the list."""
        if self._layout.is_current or not self.file or self._format is formats.MOE:
            return record
        is_past_end = record.get("kernelId") == str(len(self.file.gemm_list.kernels))
        is_ck = format_of_kernel(record.get("kernelName", ""))
        return record | {"kernelId": "-1"} if is_past_end and not is_ck else record

    def _foreign_backends(self, backend: str) -> set[str]:
        has_libtype = "libtype" in self._layout.columns
        if self._layout.is_current and (has_libtype or self._format is formats.MOE):
            return set(backend.split(STAGE_JOINER))
        return _OLD_BF16_BACKENDS if has_libtype else _WITHOUT_LIBTYPE.get(self._format, set())

    def _require_exportable(self, row: Row) -> None:
        if row.gfx not in ARCHITECTURES:
            raise UnfitError(f"{row.gfx} is not a GPU that tune builds for")
        problem, device, candidate = row.problem, describe(row.gfx, row.cu_num), row.candidate
        family = registry.find_family(problem, device, candidate)
        if not family or not family.is_exportable(problem, candidate):
            raise UnfitError("AITER cannot run its kernel, and no other was timed for it")
        if objection := family.objection(problem, device, candidate):
            raise UnfitError(f"its kernel is not valid: {objection}")

    def _place_gemm(self, row: Row) -> Record:
        fields = kernel_names.gemm_fields(self._format, row["kernelName"])
        if not self.file or not fields:
            raise UnfitError(f"this AITER has no list of {self._format.name} kernels that takes it")
        listed, names = self.file.gemm_list, self.file.names(self._format)
        own_id = int(row["kernelId"]) if re.fullmatch("[0-9]{1,9}", row["kernelId"]) else -1
        if names.get(own_id) == row["kernelName"]:
            return {}
        fields = self._with_waves(row, fields, listed)
        name = kernel_names.gemm_name(self._format, fields, with_waves=listed.names_waves)
        number = listed.find(fields)
        if number is None and name in names.values():
            raise UnfitError("AITER's list has another kernel of the same name")
        return {
            "kernelId": str(_add(listed, fields) if number is None else number),
            "kernelName": name,
        }

    def _with_waves(self, row: Row, fields: Fields, listed: KernelList) -> Fields:
        """Several of AITER's grammars leave out the repeats of each wave."""
        if WAVES[0] in fields:
            return fields
        if row.is_imported:
            for kernel in listed.kernels.values():
                if all(fields.get(name, value) == value for name, value in kernel.items()):
                    return fields | kernel
        if row.gfx in ARCHITECTURES:
            family = registry.find_family(row.problem, describe(*row.device_key), row.candidate)
            if isinstance(family, GeneratedFamily):
                k = family.parameters(row.problem, row.candidate)
                return fields | dict(zip(WAVES, (k.m_repeat, k.n_repeat), strict=True))
        raise UnfitError("its kernel is not on this AITER's list, and its name does not spell it")

    def _place_stages(self, row: Row) -> Record:
        """Imported rows name what some AITER generates, and a miss costs only its heuristic."""
        if row.is_imported:
            return {}
        if row.gfx == "gfx950" and not self._layout.is_current:
            # It would not know the names, and an unknown name silently runs its heuristic.
            raise UnfitError("this AITER names its gfx950 MoE kernels otherwise; upgrade it")
        stages = [kernel_names.moe_fields(name) for name in row["kernelName"].split(STAGE_JOINER)]
        lists = [self._stage_list(row, stage) for stage in (1, 2)]
        if len(stages) != len(lists) or not (stages[0] and stages[1]):
            raise UnfitError("its kernels' names are outside AITER's grammar")
        for fields, listed in zip(filter(None, stages), lists, strict=True):
            if listed.find(fields) is None:
                _add(listed, fields)
        return {"block_m": str(stages[0]["MPerBlock"])}

    def _stage_list(self, row: Row, stage: int) -> KernelList:
        problem = row.problem
        assert isinstance(problem, Moe)
        types = _MOE_LISTS.get(problem.weight_dtype, "a4w4")
        is_block = types == "a8w8" and problem.scale == "block"
        name = f"{types}_gemm{stage}{'_blockscale' * is_block}_kernels_list"
        lists = self.file.lists if self.file else {}
        if not (found := lists.get(f"{name}_{row.gfx}") or lists.get(name)):
            raise UnfitError(f"this AITER has no {name}")
        return found


def _add(listed: KernelList, fields: Fields) -> int:
    if unknown := [name for name in listed.parameters if name not in fields]:
        raise UnfitError(f"this AITER's list has a field that we do not know, {unknown[0]}")
    return listed.add(fields)
