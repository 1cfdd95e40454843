"""Defines the consumers `vllm-moe` and `sglang-moe`: each server's own Triton MoE kernel.

Both servers read the tile sizes of their `fused_moe_kernel` from JSON files, which have a config
for each of several token counts. A row's "kernel" here is one such config, and an export is a
folder of such files. A row is exported only if it beat the baseline, which is the config that the
server uses without our files.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

from tuner.backends.triton.recipe import installed_version
from tuner.build.recipe import content_hash
from tuner.consumers.base import FOREIGN_KERNEL, NO_TABLE, Consumer
from tuner.consumers.export import ConsumerExport, ExportOutcome, Offers
from tuner.devices import Device
from tuner.errors import Reason
from tuner.kernels.candidate import Candidate
from tuner.kernels.family import Family
from tuner.ops.moe import Moe
from tuner.ops.problem import Problem
from tuner.tables.answer import Answer, Tier, why_refuted
from tuner.tables.row import Row, RowStatus
from tuner.tables.store import Tables
from tuner.tables.trust import row_error
from tuner.triton_moe import config_files, configs
from tuner.triton_moe.backend.moe import BACKEND, LAYERS, OWN_FAMILIES
from tuner.triton_moe.backend.recipe import kernel_hash
from tuner.triton_moe.servers import SGLANG, VLLM, MoeServer
from tuner.triton_moe.sizes import nearest_tuned

_TUNE_AGAIN = "tune it again"


@dataclass(frozen=True)
class TritonMoeConsumer(Consumer):
    """A server's `fused_moe_kernel`, which reads its configs from JSON files."""

    backends = (BACKEND,)
    server: ClassVar[MoeServer]

    def why_no_table(self, problem: Problem, device: Device) -> Reason | None:
        """Returns why we cannot tune the server's kernel for this layer, or None if we can."""
        layer, family = self.lookup_shape(problem, device), LAYERS[self.server]
        if not (isinstance(layer, Moe) and family.serves(layer, device)):
            return Reason(
                NO_TABLE,
                f"{self.title} is tuned only for gated silu or gelu experts with plain weights "
                "and no bias, in bf16, fp16, or fp8 scaled by rows or blocks",
            )
        if self.server.why_not_installed():
            return None  # there is no shipped config to check
        # The config that the server ships is the baseline, so we must be able to run it exactly.
        # Refuse the layer if that config has a key that we do not know.
        shipped_keys: set[str] = set()
        for stage in (1, 2):
            shipped_keys.update(self.server.shipped_config(layer, device, stage) or {})
        unknown = shipped_keys - configs.KNOWN_KEYS
        if unknown:
            text = f"{self.server.title}'s own config sets {min(unknown)}, which tune cannot time"
            return Reason(NO_TABLE, text)
        return None

    def lookup_shape(self, problem: Problem, device: Device) -> Problem:
        """Returns the shape whose row serves this call: the layer at the nearest tuned size."""
        if not isinstance(problem, Moe):
            return problem
        # A `preshuffle` of None would default to true on AMD. These kernels take plain weights, so
        # None becomes false here.
        plain = replace(problem, preshuffle=bool(problem.preshuffle))
        return plain.lookup_shape(device).resized(nearest_tuned(problem.tokens))

    def families(self, problem: Problem, device: Device) -> Sequence[Family[Any]]:
        """Returns the kernel families of this server, without those of the other server."""
        all_families = super().families(problem, device)
        return [family for family in all_families if family in OWN_FAMILIES[self.server]]

    def why_refuses(
        self, family: Family[Any], problem: Problem, device: Device, candidate: Candidate
    ) -> Reason | None:
        """Refuses any kernel whose name does not start with the server's, `vllm` or `sglang`."""
        if candidate.kernel.startswith(self.server.package):
            return None
        return Reason(FOREIGN_KERNEL, f"it is not a config of {self.title}")

    def defaults(
        self, problem: Problem, device: Device, *, deterministic: bool = False
    ) -> Iterator[Candidate]:
        """Yields the config that the installed server uses without our rows."""
        if isinstance(problem, Moe) and not self.server.why_not_installed():
            current_configs = self.server.existing_configs(problem, device)
            yield Candidate(
                BACKEND, configs.kernel_name(self.server, problem, device, current_configs)
            )

    def baseline_version(self, problem: Problem, device: Device) -> str:
        """Returns a hash that changes with the server's config, its kernel or Triton's version."""
        default_kernels = [candidate.kernel for candidate in self.defaults(problem, device)]
        if not default_kernels:
            return ""
        return content_hash(default_kernels, kernel_hash(self.server), installed_version())[:12]

    def lookup(self, tables: Tables, problem: Problem, device: Device) -> Iterator[Answer]:
        """Yields the rows at the nearest tuned size. An unusable row comes with the reason."""
        tuned = self.lookup_shape(problem, device)
        series = tables.series(tuned, device, self.name)
        tier = Tier.EXACT if tuned.size == problem.size else Tier.PADDED
        for row in series.at(tuned.size):
            reason = self._why_unusable(row, device) or why_refuted(series, row, tuned.size)
            yield Answer(tier, row.candidate, row, reason)

    def sizes_to_tune(
        self, tables: Tables, problem: Problem, device: Device, sizes: Collection[int]
    ) -> Mapping[int, int | None]:
        """Maps each batch size to the token count whose row would serve it."""
        return {size: nearest_tuned(size) for size in sizes}

    def export(self, offers: Offers) -> ConsumerExport:
        """Returns the config files of each layer with a row that beats the server's config.

        The result also reports, for each row, whether it was exported or why it was held back.
        """
        files: dict[str, str] = {}
        report: list[ExportOutcome] = []
        for device in offers.devices:
            by_file: dict[str, list[Row]] = defaultdict(list)
            for offered in offers.shapes:
                if offered[0].device_key != device.key:
                    continue
                # Like `lookup`, take the shape's first usable row, which may be a sibling card's.
                usable = (row for row in offered if not self._why_unusable(row, device))
                row = next(usable, offered[0])
                if reason := self.why_no_table(row.problem, device):
                    report.append(ExportOutcome(row, reason))
                else:
                    file_name = self.server.file_name(cast(Moe, row.problem), device, stage=1)
                    by_file[file_name].append(row)
            for file_name, rows in by_file.items():
                file_conflict = _why_cannot_share_file(file_name, rows)
                kernel_by_tokens = {}
                for row in rows:
                    held_back = file_conflict or self._why_unusable(row, device) or _why_no_win(row)
                    report.append(ExportOutcome(row, held_back))
                    if not held_back:
                        kernel_by_tokens[row.problem.size] = row.candidate.kernel
                if kernel_by_tokens:
                    layer = cast(Moe, rows[0].problem)
                    files |= config_files.layer_files(self.server, layer, device, kernel_by_tokens)
        return ConsumerExport(config_files.export_part(self.name, self.server, files), report)

    def _why_unusable(self, row: Row, device: Device) -> Reason | None:
        """Returns why the server cannot run the row, or why the row's timing cannot be trusted."""
        problem = row.problem
        if reason := self.why_no_table(problem, device):
            return reason
        if reason := self.why_cannot_run(problem, device, row.candidate):
            return replace(reason, remedy=f"tune with --for {self.name}")
        if error := row_error(row):  # an implausible time, or an inaccurate result
            return Reason(error.code, error.code, _TUNE_AGAIN)
        lost_on_verification = row.status is RowStatus.SLOW
        has_baseline_time = row.gain is not None
        if lost_on_verification or not has_baseline_time:
            return Reason(
                "unraced", f"it has not beaten {self.server.title}'s own config", _TUNE_AGAIN
            )
        current_version = self.baseline_version(problem, device)  # "" without the server
        if current_version and current_version != row["baseline_version"]:
            text = f"{self.server.title}'s kernel, its own config or Triton has changed since"
            return Reason("stale", text, _TUNE_AGAIN)
        return None


@dataclass(frozen=True)
class VllmTritonMoe(TritonMoeConsumer):
    name = "vllm-moe"
    title = "vLLM's Triton MoE"
    server = VLLM


@dataclass(frozen=True)
class SglangTritonMoe(TritonMoeConsumer):
    name = "sglang-moe"
    title = "SGLang's Triton MoE"
    server = SGLANG


def _why_no_win(row: Row) -> Reason | None:
    """Returns a reason to keep the server's own config, unless the row has a faster one."""
    is_servers_config = row["baseline"] == str(row.candidate)
    is_faster = row.gain is not None and row.gain > 1  # the baseline's time over the row's time
    if is_faster and not is_servers_config:
        return None
    return Reason("no gain", "the server's own config is as fast, and stays")


def _why_cannot_share_file(file_name: str, rows: Sequence[Row]) -> Reason | None:
    """Returns why the rows cannot share this file, or None if they are all for one layer.

    A file's name omits `model_dim` and `topk`, so two different layers can map to the same file.
    The server would then run both with the configs that were tuned for one.
    """
    # Describe each row's layer without its token count.
    layers = sorted({str(row.problem.resized(1)).replace(" tokens=1", "") for row in rows})
    if len(layers) == 1:
        return None
    text = f"two layers would share {file_name}: {layers[0]}, and {layers[1]}"
    return Reason("shared file", text, "give each model a results folder of its own")
