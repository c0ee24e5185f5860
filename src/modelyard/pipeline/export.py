"""Exporting a release that has passed its gates. Its artifact's format decides the files."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.kinds import kind_of
from modelyard.packaging.exports.base import Bundle, ExportSource, FileCopy
from modelyard.packaging.exports.registry import EXPORTERS
from modelyard.pipeline import records
from modelyard.pipeline.model_card import MODEL_CARD, write_model_card
from modelyard.pipeline.services import Services
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.checkpoint import File
from modelyard.schemas.evidence import Verdict
from modelyard.schemas.export import ExportPlan
from modelyard.schemas.generation import Message
from modelyard.schemas.release import Release
from modelyard.schemas.spec import Generation
from modelyard.schemas.status import ACTIVE, Status
from modelyard.serving.persona import PersonaFormat
from modelyard.serving.template import ChatTemplate
from modelyard.storage.artifacts import ArtifactStore, damaged_error
from modelyard.storage.tables.releases import ReleaseRow

_CACHED_AS = "ExportChecksum"


class Download(NamedTuple):
    """An exported file that is streamed from the store."""

    store: ArtifactStore
    artifact: str
    copy: FileCopy

    def blocks(self, start: int, stop: int) -> Iterator[bytes]:
        """Yield a range of the file's bytes. This blocks on the store."""
        with self.store.open(self.artifact, self.copy.file) as stream:
            yield from self.copy.blocks(stream, start, stop)

    def checksum(self) -> File:
        """Return the file's checksum. Raise unless the artifact's file matches its own."""
        file, header, skipped = self.copy
        with self.store.open(self.artifact, file) as stream:
            stored, exported = hashlib.sha256(stream.read(skipped)), hashlib.sha256(header)
            for block in self.copy.blocks(stream, len(header), self.copy.size):
                stored.update(block)
                exported.update(block)
        if stored.hexdigest() != file.sha256:
            raise damaged_error(f"{file.name} in {self.store.location(self.artifact)}")
        return File(name=file.name, bytes=self.copy.size, sha256=exported.hexdigest())


async def plan_export(services: Services, ref: str) -> ExportPlan:
    """List a release's exported files. The first call reads any weights whose header changes."""
    row, release = await services.database.read(lambda session: _find_passed(session, ref))
    bundle = await run_in_lane("export", _bundle, services.store, row)
    assert row.manifest
    digest = row.manifest.digest
    files = [await _listed(services, Download(services.store, digest, c)) for c in bundle.copies]
    files += [_text_file(name, text) for name, text in bundle.texts.items()]
    warnings = [*_release_warnings(row, release), *bundle.warnings]
    card = write_model_card(release, row.inputs, bundle, files, warnings)
    return ExportPlan(
        release=row.ref,
        format=row.inputs.format,
        artifact=digest,
        files=[*files, _text_file(MODEL_CARD, card)],
        warnings=warnings,
        texts=bundle.texts | {MODEL_CARD: card},
    )


async def find_download(services: Services, ref: str, name: str) -> Download:
    row, _ = await services.database.read(lambda session: _find_passed(session, ref))
    bundle = await run_in_lane("export", _bundle, services.store, row)
    assert row.manifest
    for copy in bundle.copies:
        if copy.file.name == name:
            return Download(services.store, row.manifest.digest, copy)
    message = f"The export of {row.ref} has no file {name!r:.80} to download."
    raise ModelyardError(Code.NOT_FOUND, message, "Its plan lists its files, and has the texts.")


def export_source(
    model: str, store: ArtifactStore, manifest: Manifest, context: int, generation: Generation
) -> ExportSource:
    """Describe a release to its format's exporter, which renders templates in the sandbox."""

    def render(template: str, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        tokens = source.prompting.special_tokens
        return ChatTemplate(template, tokens).render(messages, variables=variables)

    persona_stops = PersonaFormat(generation.persona, str).stops([]) if generation.persona else []
    stops = [*(generation.stop or ()), *persona_stops]
    source = ExportSource(model, store, manifest, context, generation, stops, render)
    return source


def _find_passed(session: Session, ref: str) -> tuple[ReleaseRow, Release]:
    row = records.find(session, ref)
    if row.inputs.format not in EXPORTERS:
        message = f"{row.ref} is {kind_of(row.inputs).description}, and has no weights to export."
        raise ModelyardError(Code.UNSUPPORTED, message, "Export a release of a model's weights.")
    if row.status is Status.FAILED and row.error:
        is_check = row.error.as_error().is_a(Code.CHECK_FAILED)
        raise ModelyardError(
            Code.CHECK_FAILED if is_check else Code.CONFLICT,
            f"{row.ref} failed, so it is not exported. {row.error.message}",
            "Export a release that has passed.",
        )
    if row.status not in (Status.DEPLOYED, Status.INACTIVE) or not row.is_past_promotion:
        raise ModelyardError(
            Code.CONFLICT,
            f"{row.ref} is {row.status}, and has not passed its checks."
            if not row.is_past_promotion
            else f"{row.ref} is {row.status}, so it is not exported.",
            "Wait for them." if row.status in ACTIVE else "Export a release that has passed.",
        )
    return row, records.to_release(row)


def _bundle(store: ArtifactStore, row: ReleaseRow) -> Bundle:
    assert row.manifest
    assert row.launch
    if not store.manifest(row.manifest.digest):
        message = f"The artifact of {row.ref} is no longer in the store."
        raise ModelyardError(Code.CONFLICT, message, "Redeploy the release, which rebuilds it.")
    source = export_source(row.model, store, row.manifest, row.launch.context, row.spec.generation)
    return EXPORTERS[row.inputs.format](source)


async def _listed(services: Services, download: Download) -> File:
    file, header, _ = download.copy
    if not header:
        return file
    key = digest_of(file, hashlib.sha256(header).hexdigest())
    if not (listed := await services.result_cache.get(_CACHED_AS, key, File)):
        listed = await run_in_lane("export checksum", download.checksum)
        await services.result_cache.put(_CACHED_AS, key, listed)
    return listed


def _text_file(name: str, text: str) -> File:
    data = text.encode()
    return File(name=name, bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def _release_warnings(row: ReleaseRow, release: Release) -> Iterator[str]:
    """Yield doubts about the release itself, and name the settings that only the gateway has."""
    fidelity, generation = release.checks.get("fidelity"), row.spec.generation
    if not fidelity or fidelity.verdict is not Verdict.PASSED:
        reason = fidelity.summary if fidelity else ""
        yield f"These weights were not verified against a source checkpoint. {reason}".strip()
    if row.rolled_back:
        yield f"{row.ref} was rolled back after it went live."
    if generation.best_of > 1:
        yield "generation.best_of is not exported: each reply is one sample, with no reward model."
    if generation.truncate:
        yield "generation.truncate is not exported: a long prompt is left to the other program."
    if generation.max_input_tokens:
        yield "generation.max_input_tokens is not exported: only the context limits a prompt."
