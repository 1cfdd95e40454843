"""Assembles the export folder for vLLM or SGLang, as `tune export --to vllm` does.

A server reads up to three kinds of table: AITER's, TunableOp's and that of its own Triton MoE. The
export has one `Part` (files and environment variables) for each, and a last part that sets the
server's own variables. `prepare` chooses the rows, and `ServerExport.write` writes the folder.

vLLM needs extra care. It runs a rowwise fp8 layer with torch until AITER's table has any row for
the layer's N and K, and then calls AITER at every M. So one exported row *moves* the whole layer to
AITER, and the layer's rows are exported only if they beat torch as a set.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

from tuner import paths, settings
from tuner.aiter import formats
from tuner.aiter.export import folder as aiter_folder
from tuner.aiter.export.folder import Export
from tuner.aiter.export.plan import Decision, Permissions, RowOutcome
from tuner.aiter.install import Install, chosen
from tuner.all_consumers import CONSUMERS
from tuner.consumers.export import ExportOutcome, Offers, offers_of
from tuner.devices import Device
from tuner.errors import Reason, TuneError
from tuner.export import folder as export_folder
from tuner.export.deploy import DeployError, Note, without_export
from tuner.export.folder import Part, Version
from tuner.export.scripts import APPLY
from tuner.ops.gemm import Gemm
from tuner.servers import common, hook, sglang_tables
from tuner.servers.moves import decide_moves, is_raced_against_torch
from tuner.servers.releases import SGLANG, VLLM, ServerRelease
from tuner.servers.route import AITER, TUNABLEOP
from tuner.tables.reading import gc_paused
from tuner.tables.store import Tables

_SERVER_PART = "server"
_PRECAUTIONS_PART = "vllm-precautions"
_SGLANG_PART = "sglang-tables"


@dataclass(frozen=True)
class ServerExport:
    """The parts of one export, in the order in which `apply.sh` applies them."""

    folder: Path
    parts: Sequence[Part]
    aiter: Export | None
    """The decisions on our rows for AITER, or None if AITER is off or we have no rows for it."""
    others: Mapping[str, Sequence[ExportOutcome]] = dataclasses.field(default_factory=dict)
    """The decisions on our rows for TunableOp and the Triton MoE, by each consumer's title."""
    keeps_others: bool = False
    """Whether to keep the parts already in the folder that `parts` does not replace."""

    @property
    def has_rows(self) -> bool:
        return any(not part.is_empty for part in self.parts)

    @property
    def files(self) -> list[Path]:
        names = [name for part in self.parts for name in part.files]
        return [self.folder / name for name in (APPLY, *names)]

    def version(self) -> Version:
        """Returns the export's content in memory, for comparing with the folder or staging."""
        return export_folder.compose(self.folder, self.parts, keeps_others=self.keeps_others)

    @gc_paused()
    def write(self, note: Note, *, builds: bool = True) -> str:
        """Replaces the export in the folder, and returns instructions for the user."""
        aiter_root = self.aiter.install.root if self.aiter else settings.current().aiter
        with settings.changed(aiter=aiter_root):
            return export_folder.write(
                self.folder, self.parts, note, builds=builds, keeps_others=self.keeps_others
            )


@gc_paused()
def prepare(
    release: ServerRelease | None,
    tables: Tables,
    devices: Sequence[Device],
    folder: Path,
    permissions: Permissions,
    *,
    predicted: bool = False,
) -> ServerExport:
    """Decides which rows to export for each table that the server reads, and writes nothing.

    Call it inside `server_default_tables`, so that our rows are compared with the rows that the
    server loads.

    Args:
        release: The server. If it is None, as for `--to aiter`, only AITER's rows are exported.
        permissions: Which rows may be exported although they were not timed against AITER.
        predicted: Whether to offer AITER the predicted row of a shape that has no measured row.

    Raises:
        TuneError: If there are rows for AITER, but AITER is neither installed nor named.
    """
    install = chosen()
    if release is None:
        if not install:
            remedy = "name a checkout or install with --aiter"
            raise TuneError("AITER is not installed here", code="no AITER", remedy=remedy)
        offers = offers_of(tables, AITER, devices, predicted=predicted)
        return _for_aiter_alone(tables, offers, install, folder, permissions)
    uses_aiter = release.uses_aiter()
    table_names = {table.name for table in tables.ids}
    aiter_export = None
    parts = []
    others = {}
    if uses_aiter and (AITER in table_names or predicted):
        if not install:
            remedy = f"name it with --aiter, or set {release.switch}=0 for a server without it"
            raise TuneError("AITER is not installed here", code="no AITER", remedy=remedy)
        offers = offers_of(tables, AITER, devices, predicted=predicted)
        aiter_export = _decide_aiter(release, tables, offers, install, folder, permissions)
        aiter_part = aiter_export.part()
        if not aiter_part.is_empty:
            if release is SGLANG:  # Our rows go on top of SGLang's, so SGLang's are applied first.
                parts.append(_sglang_part(aiter_export))
            parts.append(aiter_part)
    for name in (TUNABLEOP, f"{release.name}-moe"):
        if name in table_names:
            offers, held_back = _without_moved(offers_of(tables, name, devices), aiter_export)
            export = CONSUMERS[name]().export(offers)
            others[CONSUMERS[name].title] = [*export.rows, *held_back]
            if not export.part.is_empty:
                parts.append(export.part)
    if parts:
        is_for_amd = any(device.is_amd for device in devices)
        parts.append(_server_part(release, uses_aiter if is_for_amd else None))
    return ServerExport(folder.resolve(), parts, aiter_export, others)


def _for_aiter_alone(
    tables: Tables, offers: Offers, install: Install, folder: Path, permissions: Permissions
) -> ServerExport:
    """Returns the export of `--to aiter`, which has only AITER's rows and names no server.

    The server may still be vLLM. So if vLLM is installed, or a row was tuned for vLLM, the export
    also sets the variables that vLLM needs, such as a separate compile cache for these tables.
    """
    release = VLLM if VLLM.installed_version() else None
    aiter_export = _decide_aiter(release, tables, offers, install, folder, permissions)
    parts = [aiter_export.part()]
    exported = aiter_export.exported_rows
    was_tuned_for_vllm = any(map(is_raced_against_torch, exported))
    if exported and (release or was_tuned_for_vllm):
        parts.append(replace(_server_part(VLLM, uses_aiter=None), name=_PRECAUTIONS_PART))
    else:  # An empty part removes the variables that an earlier export set.
        parts.append(Part(_PRECAUTIONS_PART))
    return ServerExport(aiter_export.folder, parts, aiter_export, keeps_others=True)


def _decide_aiter(
    release: ServerRelease | None,
    tables: Tables,
    offers: Offers,
    install: Install,
    folder: Path,
    permissions: Permissions,
) -> Export:
    """Decides which of the offered rows go into AITER's tables.

    Most rows are judged one by one, against AITER's default. A layer that would move is judged as a
    whole, against torch. Its `Move` has the rows that were `offered` for each size, and the rows
    that are chosen, in `exported_rows`. None are chosen if the layer should stay with torch.
    """
    moves = [] if release is SGLANG else decide_moves(tables, offers, install, permissions)
    if release is None:
        # The server may not be vLLM, so only a layer that was timed against torch is judged as a
        # whole. The rows of the other layers are judged one by one.
        moves = [move for move in moves if move.was_raced]
    # `offers.shapes` has a list of rows for each shape. Drop the lists that a `Move` covers, and
    # add only the rows that the `Move` chose. Lists cannot be hashed, so `id` identifies them.
    covered_ids = {id(rows) for move in moves for rows in move.offered}
    moving_rows = [row for move in moves for row in move.exported_rows.values()]
    shapes = [rows for rows in offers.shapes if id(rows) not in covered_ids]
    shapes += [[row] for row in moving_rows]
    # The chosen rows were compared with torch, so they need not beat AITER's default as well.
    permissions = replace(permissions, judged=frozenset(row.problem for row in moving_rows))
    export = aiter_folder.prepare(replace(offers, shapes=shapes), install, folder, permissions)
    # Report the sizes that a `Move` left out as held back.
    for move in moves:
        cause = str(move.why_not or "another exported row of this layer covers this size")
        for rows in move.offered:
            preferred_row = rows[0]
            if preferred_row.problem.size not in move.exported_rows:
                export.unplanned.append(Decision(preferred_row, RowOutcome.HELD, cause))
    return export


def _server_part(release: ServerRelease, uses_aiter: bool | None) -> Part:
    """Returns the part that sets the server's own variables.

    `release.switch` names the variable that turns AITER on, such as `VLLM_ROCM_USE_AITER`. If
    `uses_aiter` is None, the part leaves that variable alone.
    """
    switch = "" if uses_aiter is None else release.switch
    hook_settings = {"server": release.name, "switch": switch, "uses_aiter": uses_aiter}
    return Part(_SERVER_PART, hook=hook, settings=hook_settings)


@contextlib.contextmanager
def server_default_tables(server: str | None, install: Install | None) -> Iterator[None]:
    """Points AITER, within a `with` block, at the tables that the server loads without an export.

    Tuning has to beat those tables. They differ from AITER's own only for SGLang, which merges rows
    of its own into them. For any other server, this does nothing.
    """
    variables = {}
    if server == SGLANG.name and install:
        wanted = [_table_spec(install, format) for format in formats.FORMATS]
        environment, folder = without_export(os.environ), paths.cache_dir() / "servers"
        try:
            variables = sglang_tables.merged_tables(wanted, install.root, environment, folder)
        except (DeployError, OSError) as error:
            raise TuneError(f"cannot merge SGLang's rows into AITER's tables: {error}") from None
    with mock.patch.dict(os.environ, variables):  # This restores the environment afterwards.
        yield


def _sglang_part(export: Export) -> Part:
    """Returns the part that keeps SGLang's own rows in the AITER tables that we replace."""
    wanted = [_table_spec(export.install, plan.format) for plan in export.plans if plan.records]
    hook_settings = {"aiter": str(export.install.root), "tables": wanted}
    return Part(_SGLANG_PART, hook=sglang_tables, settings=hook_settings)


def _table_spec(install: Install, format: formats.Format) -> sglang_tables.Table:
    """Describes one of AITER's tables as the plain dict that `sglang_tables` takes."""
    key = list(install.key_columns(format))
    return {"name": format.name, "stem": format.stem, "variable": format.variable, "key": key}


def _without_moved(offers: Offers, aiter: Export | None) -> tuple[Offers, list[ExportOutcome]]:
    """Returns the offers without the layers that move to AITER, and those layers' rows.

    Torch does not run a layer that has moved, so its TunableOp rows would never be read.
    """
    moved_layers = set()  # A layer is identified by its shape at M = 1, as torch would run it.
    for row in aiter.exported_rows if aiter else ():
        if is_raced_against_torch(row) and isinstance(row.problem, Gemm):
            moved_layers.add(common.plain(row.problem).resized(1))
    reason = Reason("moved", "its layer moves to AITER, which is faster")
    staying, held_back = [], []
    for rows in offers.shapes:
        if rows[0].problem.resized(1) in moved_layers:
            held_back.append(ExportOutcome(rows[0], reason))
        else:
            staying.append(rows)
    return replace(offers, shapes=staying), held_back
