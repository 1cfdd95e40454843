"""Lists the kernels that one AITER ships for a problem's types, and writes them as table cells.

AITER names its kernels in three places: in *manifests* (CSV files of assembly kernels), in *lists*
(Python code for the other kernels), and in the tuned rows that it ships. Manifests and lists are
its *catalogues*. From the `Inventory`, `ranking.py` then picks the kernels to time for a shape.

A kernel's `generator` is the library that it comes from. For a GEMM, that is the `libtype` in
AITER's tables, such as `asm`, `flydsl` or `opus`. A `Format` describes one of those tables.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.aiter import formats, own_kernels
from tuner.aiter.catalogues import Catalogues
from tuner.aiter.formats import FALLBACK_TAG, Format, Split
from tuner.aiter.install import Install
from tuner.aiter.own_kernels import (
    AiterKernel,
    MoeKernels,
    gemm_kernel,
    moe_kernel,
    parse_gemm,
    parse_moe,
)
from tuner.kernels.candidate import Candidate
from tuner.ops import schemes
from tuner.ops.gemm import Gemm
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.row import TAG, Row

MAX_SPLIT_K = 16
CK_MOE_LIST = "csrc/ck_gemm_moe_2stages_codegen/gemm_moe_ck2stages_common.py"
FLYDSL_MOE_LIST = "aiter/ops/flydsl/moe_kernels.py"
OPUS_LIST = "csrc/opus_gemm/opus_gemm_common.py"

# MoE sorts the tokens by expert, and pads each expert's rows to a multiple of `block_m`. For a
# layer of two stages, AITER's tuner tries only these values.
_BLOCK_MS = (16, 32, 64, 128)
# The functions in `CK_MOE_LIST` take these names for our types, and these numbers for our scalings.
_CK_TYPES = {"bf16": "b16", "fp16": "f16", "fp8": "f8", "int8": "i8", "int4": "i4", "fp4": "fp4x2"}
_CK_SCALES = {"none": 0, "tensor": 1, "rowwise": 2, "block": 4}
_CK_MICROSCALED = 3
# The `generator` of a CK stage, and that of an assembly stage. Assembly has only first stages.
_CK_STAGE, _ASSEMBLY_STAGE = "moe_ck2stages", "fmoe_stage1"
# The words for each scheme in the file names of the one-stage manifests.
_ONE_STAGE_SCALINGS = {
    schemes.FP8_ROWWISE: ("pertokenFp8",),
    schemes.INT8_ROWWISE: ("pertokenInt8",),
    schemes.FP8_BLOCK: ("blockscaleFp8", "blockscaleBf16"),
    schemes.MXFP4: ("pertokenMXfp4",),
}


class GemmEntry(NamedTuple):
    """What AITER's catalogues say about one GEMM kernel."""

    id: int
    """The number for a row's `kernelId` or `solidx`. It is 0 for an assembly kernel."""
    splits: tuple[int, ...]
    """The counts of K splits with which the kernel can run."""
    source: str = ""
    """The path in an AITER checkout of the file that lists the kernel. Empty if no file does."""


@dataclass
class MoeListing:
    """The MoE kernels for one layer, each with the path of the catalogue that lists it.

    A layer runs as one kernel, or as two stages: the gate and up GEMM, and then the down GEMM.
    """

    one_stage: dict[MoeKernels, str] = field(default_factory=dict)
    """Maps each kernel that runs the whole layer to its catalogue."""
    stages: tuple[dict[tuple[AiterKernel, int], str], ...] = field(default_factory=lambda: ({}, {}))
    """For stages 1 and 2, maps a kernel and a `block_m` it can run at to its catalogue."""
    partners: dict[str, set[str]] = field(default_factory=dict)
    """Maps a first stage's `AiterKernel.generator` to the generators of valid second stages."""

    def add_pair(self, first: str, second: str) -> None:
        """Lets a stage 1 of the generator `first` run with a stage 2 of the generator `second`."""
        self.partners.setdefault(first, set()).add(second)


class Inventory:
    """The kernels that one AITER has for one architecture."""

    def __init__(self, install: Install, gfx: str) -> None:
        self.install = install
        self.gfx = gfx
        self.winners = functools.cache(self._read_winners)
        """Returns a table's shipped rows, each with the candidate that won it."""
        self._catalogues = Catalogues(install, gfx)
        self._gemms: dict[object, dict[AiterKernel, GemmEntry]] = {}
        self._layers: dict[object, MoeListing] = {}

    def gemm_kernels(self, problem: Gemm, format: Format) -> dict[AiterKernel, GemmEntry]:
        """Returns the kernels for the problem's types that the op of the table `format` can run.

        hipBLASLt's kernels are left out, because listing them needs a GPU.
        """
        key = (format, problem.kind)
        if key not in self._gemms:
            kernels = dict(self._listed_gemms(problem, format))
            # A generator without a catalogue, such as opus, gets its kernels from the shipped rows.
            # Assembly kernels never do, even if the manifests have none for these types.
            listed_generators = {"asm", *(kernel.generator for kernel in kernels)}
            for kernel, entry in self._shipped_gemms(problem, format):
                if kernel.generator not in listed_generators:
                    kernels[kernel] = entry
            libtypes = self._runnable_libtypes(problem, format)
            self._gemms[key] = {
                kernel: entry for kernel, entry in kernels.items() if kernel.generator in libtypes
            }
        return self._gemms[key]

    def moe_kernels(self, problem: Moe) -> MoeListing:
        """Returns the kernels that AITER has for the layer, whatever its token count."""
        key = (_layer_key(problem), problem.activation)
        if key not in self._layers:
            listing = MoeListing()
            self._add_shipped_stages(listing, problem)
            self._add_listed_stages(listing, problem)
            listing.one_stage.update(self._one_stage_kernels(problem))
            # The listing is stored last, because races in other threads ask for the same layer.
            self._layers[key] = listing
        return self._layers[key]

    def cells(self, problem: Problem, candidate: Candidate) -> dict[str, str]:
        """Returns the cells with which a row of AITER's table selects the candidate."""
        if layer := parse_moe(candidate.kernel):
            return _moe_cells(layer, candidate.split_k)
        format, kernel = formats.format_of(problem), parse_gemm(candidate.kernel)
        assert format and kernel and isinstance(problem, Gemm)
        if kernel.generator == "hipblaslt":
            kernel_id, _, _version = kernel.name.partition("@")  # the name is `index@version`
        else:
            kernel_id = str(self.gemm_kernels(problem, format)[kernel].id)
        id_column = "solidx" if "solidx" in format.columns else "kernelId"
        split = format.split_of(kernel.generator)
        # Depending on the table and the generator, `splitK` holds the count of splits or its log2.
        # `write` spells one split as 0, but an assembly launcher that takes a count needs a 1.
        if split is Split.COUNT and kernel.generator == "asm":
            split_cell = str(candidate.split_k)
        else:
            split_cell = str(split.write(candidate.split_k))
        return {
            "libtype": kernel.generator,
            id_column: kernel_id,
            "splitK": split_cell,
            "kernelName": kernel.name,
        }

    def sources(self, problem: Problem, candidate: Candidate) -> list[str] | None:
        """Returns the catalogues that list a candidate's kernels, or None if AITER lacks a kernel.

        A kernel that exists but is in no catalogue, such as `torch`, adds no file to the result.
        """
        files: list[str | None]
        if isinstance(problem, Moe):
            listing, layer = self.moe_kernels(problem), parse_moe(candidate.kernel)
            assert layer
            if layer.is_one_stage:
                files = [listing.one_stage.get(layer)]
            else:
                stages = zip(listing.stages, layer.stages, strict=True)
                files = [listed.get((kernel, layer.block_m)) for listed, kernel in stages]
        else:
            format, kernel = formats.format_of(problem), parse_gemm(candidate.kernel)
            assert format and kernel and isinstance(problem, Gemm)
            entry = self.gemm_kernels(problem, format).get(kernel)
            if not entry or candidate.split_k not in entry.splits:
                return None
            files = [entry.source]
        if None in files:
            return None
        return [file for file in files if file]

    def ck_stages(self, problem: Moe) -> tuple[list[str], list[str]]:
        """Returns the names of AITER's CK kernels for the layer's types, for stages 1 and 2."""
        p = problem
        types = [_CK_TYPES[dtype] for dtype in (p.dtype, p.weight_dtype, p.out_dtype)]
        scale = _CK_MICROSCALED if p.is_microscaled else _CK_SCALES[p.scale]
        n_swizzle, preshuffle = False, True
        common = (*types, n_swizzle, scale)
        # Exactly one of the stages multiplies by the routing weights.
        first_is_weighted, second_is_weighted = p.weight_first, not p.weight_first
        first_arguments = (*common, p.activation, first_is_weighted, preshuffle)
        second_arguments = (*common, second_is_weighted, preshuffle)
        first, second = self._catalogues.lists(
            (CK_MOE_LIST, "get_gemm1_kernels_list", *first_arguments),
            (CK_MOE_LIST, "get_gemm2_kernels_list", *second_arguments),
        )
        # For an activation that it does not know, an early release lists GELU kernels. Drop those.
        return [name for name in first if f"_{p.activation}_" in name], list(second)

    def _read_winners(self, format: Format) -> list[tuple[Row, Candidate]]:
        """Returns the shipped rows of every GPU, each with the candidate that it runs.

        The fallback rows, which AITER reads only if FlyDSL is missing, are left out.
        """
        rows = (row for row in self.install.shipped_rows(format) if row[TAG] != FALLBACK_TAG)
        return [(row, own_kernels.candidate_of(row) or row.candidate) for row in rows]

    def _runnable_libtypes(self, p: Gemm, format: Format) -> set[str]:
        """Returns the libtypes that the table's op can run for these types.

        The op's source has a branch for each libtype that it runs, so we search it for the names.
        """
        op_source = self.install.source(format.op.file.removeprefix("aiter/"))
        libtypes = {name for name in own_kernels.LIBTYPES if name in op_source} - {"hipblaslt"}
        if "q_dtype_w" not in format.shape_columns:
            return libtypes
        # The column `q_dtype_w` marks a table that int8 and fp8 share. The preshuffled int8 op runs
        # only assembly, and the preshuffled fp8 op never does.
        return libtypes & {"asm"} if p.dtype == "int8" else libtypes - {"asm"}

    def _listed_gemms(self, p: Gemm, format: Format) -> Iterator[tuple[AiterKernel, GemmEntry]]:
        """Yields a table's kernels for the problem's types, except those known only from rows."""
        yield from _uncatalogued_gemms(p, format)
        if p.scale == "tensor" or p.dtype == "fp16":
            return  # these types get no kernel from a catalogue
        yield from self._assembly_gemms(p, format)
        if p.preshuffle and p.scale == "none":
            return  # FlyDSL lists its 16-bit kernels for plain weights only
        for libtype, list_requests in format.lists.items():
            for id_by_name in self._catalogues.lists(*list_requests):
                for name, kernel_id in id_by_name.items():
                    kernel = gemm_kernel(libtype, name)
                    yield kernel, _gemm_entry(format, kernel, kernel_id)

    def _assembly_gemms(self, p: Gemm, format: Format) -> Iterator[tuple[AiterKernel, GemmEntry]]:
        """Yields the kernels in the table's manifests that take the problem's layout and bias."""
        for source, line in self._catalogues.manifest(format.manifest):
            is_shuffled = "1" in (line.get("bpreshuffle"), line.get("bPreshuffle"))
            lacks_bias = p.bias and line.get("bias") != "1"
            if is_shuffled != p.preshuffle or lacks_bias:
                continue
            can_split = line.get("splitK") == "1"
            splits = _expressible_splits(format.asm_split) if can_split else (1,)
            # The column `subK` marks the 16-bit kernels. If such a kernel can split K, it must.
            if can_split and "subK" in line:
                splits = tuple(count for count in splits if count > 1)
            yield gemm_kernel("asm", line["knl_name"]), GemmEntry(0, splits, source)

    def _shipped_gemms(self, p: Gemm, format: Format) -> Iterator[tuple[AiterKernel, GemmEntry]]:
        """Yields the kernels that AITER's shipped rows name for the problem's types on this gfx.

        The rows are the only source for two generators. For opus, AITER builds only the kernels
        that are in its rows. For FlyDSL's 16-bit kernels, AITER's releases from September 2026 on
        need a GPU to make the list.
        """
        for row, candidate in self.winners(format):
            if row.gfx != self.gfx or _gemm_key(row.problem) != _gemm_key(p):
                continue
            if kernel := parse_gemm(candidate.kernel):
                yield kernel, _gemm_entry(format, kernel, int(row.number("kernelId") or 0))

    def _add_shipped_stages(self, listing: MoeListing, p: Moe) -> None:
        """Adds the stages that AITER's shipped rows name for layers of the same types and widths.

        Some shipped stages are in no catalogue, so we cannot know which other widths they support.
        """
        key = _layer_key(p)
        for row, candidate in self.winners(formats.MOE):
            if row.gfx != self.gfx or _layer_key(row.problem) != key:
                continue
            layer = parse_moe(candidate.kernel)
            if not layer or layer.is_one_stage:
                continue
            first, second = layer.stages
            if candidate.split_k != 1 and not first.is_split_stage:
                continue  # the row splits K, but its first stage does not read a split from the row
            listing.add_pair(first.generator, second.generator)
            for listed, kernel in zip(listing.stages, layer.stages, strict=True):
                is_flydsl = kernel.generator.startswith("flydsl_moe")
                listed[kernel, layer.block_m] = FLYDSL_MOE_LIST if is_flydsl else ""

    def _add_listed_stages(self, listing: MoeListing, p: Moe) -> None:
        """Adds the stages from AITER's catalogues, and the generators that can be paired."""
        listing.add_pair(_ASSEMBLY_STAGE, _CK_STAGE)
        listing.add_pair("flydsl_moe1", "flydsl_moe2")
        listing.add_pair("flydsl_moe1", "flydsl_moe2_layout")
        listing.add_pair(_CK_STAGE, _CK_STAGE)
        if self.install.why_ignores_ck(p):  # this AITER would run FlyDSL in place of two CK stages
            listing.partners[_CK_STAGE].remove(_CK_STAGE)
        for stage, name, source in self._listed_stages(p):
            kernel = moe_kernel(name)
            if kernel.block_m in _BLOCK_MS:
                listing.stages[stage - 1][kernel, kernel.block_m] = source
        if not self.install.capabilities.asm_takes_block_m_16:
            # This AITER would run an assembly stage at a `block_m` of 32 if the row asked for 16.
            first_stages, _ = listing.stages
            for kernel, block_m in list(first_stages):
                if kernel.generator == _ASSEMBLY_STAGE and block_m == 16:
                    del first_stages[kernel, block_m]

    def _listed_stages(self, p: Moe) -> Iterator[tuple[int, str, str]]:
        """Yields `(1 or 2, kernel name, file that lists it)` for CK, FlyDSL and assembly stages."""
        if not p.gated:
            return
        # CK and assembly take equal types of weights and activations, but not `block32` (MXFP8).
        has_one_type = p.weight_dtype == p.dtype and p.scale != "block32"
        is_rowwise_int4 = p.weight_dtype == "int4" and p.scale == "rowwise"
        if has_one_type or is_rowwise_int4:
            for stage, names in enumerate(self.ck_stages(p), 1):
                yield from ((stage, name, CK_MOE_LIST) for name in names)
        if p.is_microscaled and not p.weight_first:
            yield from ((stage, name, FLYDSL_MOE_LIST) for stage, name in self._flydsl_stages(p))
        if has_one_type and p.dtype in ("fp8", "int8") and p.activation in ("silu", "gelu"):
            # The manifest's name spells the layer's types, and `g1u1` means a gated layer.
            weighted = "_doweight" if p.weight_first else ""
            blocked = "_blockscale" if p.scale == "block" else ""
            types = f"{p.out_dtype}_pertoken{p.dtype.title()}{weighted}{blocked}"
            manifest = f"fmoe_2stages/fmoe_stage1_{types}_g1u1.csv"
            for source, line in self._catalogues.manifest(manifest):
                yield 1, line["knl_name"], source

    def _flydsl_stages(self, p: Moe) -> Iterator[tuple[int, str]]:
        """Yields `(1 or 2, kernel name)` for FlyDSL's stages.

        Some stages also have a variant, which is selected by adding a suffix to the listed name.
        """
        types: tuple[str, ...]
        block_ms: tuple[int, ...]
        if p.weight_dtype == "int4":
            ending = "_int4_bf16"
            types = (p.out_dtype,)
            block_ms = _BLOCK_MS
        else:
            ending = ""
            types = (p.dtype, p.weight_dtype, p.out_dtype)
            block_ms = tuple(block_m for block_m in _BLOCK_MS if block_m > 16)
        firsts, seconds = self._catalogues.lists(
            (FLYDSL_MOE_LIST, f"get_flydsl_stage1_kernels{ending}", *types),
            (FLYDSL_MOE_LIST, f"get_flydsl_stage2_kernels{ending}", *types),
        )
        for name in firsts:
            if moe_kernel(name).block_m in block_ms:
                yield 1, name
                if p.dtype in ("fp4", "fp8"):  # with this suffix, the stage quantises its result
                    yield 1, f"{name}_{p.dtype}"
        for name in seconds:
            tile_m = moe_kernel(name).block_m
            if tile_m in block_ms:
                yield 2, name
            # With `_sbm64`, a kernel whose tile has 32 rows runs in a layer whose `block_m` is 64.
            yield 2, f"{name}_sbm{2 * tile_m}"
        if p.dtype in ("fp4", "fp8") and p.out_dtype == "bf16":
            # These types have a further list of second stages, which is made for each `block_m`.
            function = "get_flydsl_stage2_v2_kernels"
            requests = [(FLYDSL_MOE_LIST, function, *types, block_m) for block_m in block_ms]
            for names in self._catalogues.lists(*requests):
                yield from ((2, name) for name in names)

    def _one_stage_kernels(self, p: Moe) -> Iterator[tuple[MoeKernels, str]]:
        """Yields each kernel that runs the whole layer, and the manifest that lists it.

        A layer without a gate gets no kernel, because AITER's launchers for it take no kernel name.
        """
        if not p.gated or (
            p.weight_first and not self.install.capabilities.one_stage_takes_weight_first
        ):
            return
        # `tkw1` marks the kernels that apply the routing weights before the activation.
        ending = f"g1u1_{p.activation}_tkw1" if p.weight_first else f"g1u1_{p.activation}"
        for scaling in _ONE_STAGE_SCALINGS.get(p.scheme, ()):
            manifest = f"fmoe/{p.activation}/fmoe_{p.out_dtype}_{scaling}_{ending}.csv"
            for source, line in self._catalogues.manifest(manifest):
                name, flat = line["knl_name"], int(line.get("flat") or 0)
                if line["smf"] != "0" or re.search("_multix|int4", name, re.IGNORECASE):
                    continue  # the kernel needs smoothing scales, or 4-bit weights
                # A `flat` kernel routes the tokens itself. An `xbf16` kernel takes 16-bit
                # activations, and quantises them itself.
                xbf16 = bool(flat) or scaling == "blockscaleBf16"
                if xbf16 and not flat and self.gfx != "gfx950":
                    continue  # AITER's tuner tries these kernels only on gfx950
                block_m = int(line["subGU_m"])
                yield MoeKernels(block_m, (moe_kernel(name),), xbf16, flat), source


inventory_of = functools.cache(Inventory)


def _moe_cells(layer: MoeKernels, split_k: int) -> dict[str, str]:
    """Returns the cells with which a row of AITER's MoE table selects these kernels."""
    return {
        "block_m": str(layer.block_m),
        "ksplit": str(Split.COUNT.write(split_k)),
        "kernelName1": layer.stages[0].name,
        "kernelName2": "" if layer.is_one_stage else layer.stages[1].name,
        "run_1stage": str(int(layer.is_one_stage)),
        "xbf16": str(int(layer.xbf16)),  # whether the kernel quantises the activations itself
        "flat": str(layer.flat),  # non-zero if the kernel routes the tokens itself
        "nt": str(int(layer.nt)),  # whether the weights' loads are non-temporal
    }


def _uncatalogued_gemms(p: Gemm, format: Format) -> Iterator[tuple[AiterKernel, GemmEntry]]:
    """Yields the table's fixed choices that no catalogue lists, such as `torch` or `triton`."""
    table_has_both_layouts = "bpreshuffle" in format.shape_columns
    if p.preshuffle and table_has_both_layouts:
        return  # in such a table, these kernels take only unshuffled weights
    for libtype, name, kernel_id in format.unlisted_kernels:
        if p.scale != "tensor" or libtype == "torch":  # only torch takes per-tensor scales
            yield gemm_kernel(libtype, name), GemmEntry(kernel_id, (1,))


def _gemm_entry(format: Format, kernel: AiterKernel, kernel_id: int) -> GemmEntry:
    """Returns the entry of a kernel that is not from a manifest.

    All CK Tile kernels, and opus's split-K kernels, read their split of K from the table's row. Any
    other kernel has one fixed split, which is in its name (`_split_k4` or `_ks4`) or else is 1.
    """
    libtype = kernel.generator
    if libtype == "cktile" or (libtype == "opus" and "splitk" in kernel.name):
        splits = _expressible_splits(format.split_of(libtype))
    else:
        split_in_name = re.search(r"_(?:split_k|ks)(\d+)", kernel.name)
        splits = (int(split_in_name[1]) if split_in_name else 1,)
    if libtype in format.lists:
        first_list = format.lists[libtype][0]
        source, *_name_and_arguments = first_list
    else:
        source = OPUS_LIST if libtype == "opus" else ""
    return GemmEntry(kernel_id, splits, source)


def _expressible_splits(split: Split) -> tuple[int, ...]:
    """Returns the counts of splits to try: 1, 2, 4 and 8 if `splitK` holds a log2, for example."""
    most = 8 if split is Split.LOG2 else MAX_SPLIT_K
    return tuple(count for count in range(1, most + 1) if split.write(count) is not None)


def _gemm_key(p: Problem) -> tuple[object, ...]:
    """Returns a key that is equal for the GEMMs that can use the same kernels."""
    assert isinstance(p, Gemm)
    return p.dtype, p.out_dtype == "fp16", p.scale, p.preshuffle


def _layer_key(p: Problem) -> tuple[object, ...]:
    """Returns a key that is equal for the layers that can use the same kernels."""
    assert isinstance(p, Moe)
    # Microscaled kernels take their activation at run time, so the key omits it. They cannot
    # compute GELU, so a layer with GELU keeps a key of its own.
    omits_activation = p.is_microscaled and "gelu" not in p.activation
    activation = "" if omits_activation else p.activation
    return p.scheme, p.out_dtype, p.gated, p.weight_first, activation, p.model_dim, p.inter_dim
