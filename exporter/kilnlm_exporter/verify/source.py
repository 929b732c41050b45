"""What a decoder's checks and an encoder's both do with the GGUF that a bundle came from."""

from kilnlm_exporter.bundling.precision import StoredSource
from kilnlm_exporter.models.architectures import SourceModel
from kilnlm_exporter.verify.report import Report
from kilnlm_runtime.bundle.manifest import Manifest
from kilnlm_runtime.errors import UsageError
from kilnlm_toolchain.ir.step import Step
from kilnlm_toolchain.ir.tensors import WeightSource


def check_origin(model: SourceModel, manifest: Manifest, report: Report, same_shapes: bool) -> None:
    """A file with other shapes is refused, and one with another hash gets a note."""
    if not same_shapes:
        raise UsageError(
            f"{report.source} has other shapes than the bundle's model. "
            f"Give the file that it was exported from, {manifest.source.name}."
        )
    if model.file.sha256() != manifest.source.sha256:
        report.notes.append(
            f"The bundle was exported from another file: {manifest.source.name}, with another hash."
        )


def as_stored(model: SourceModel, manifest: Manifest, step: Step) -> WeightSource:
    """The model's tensors, in the types that the bundle holds."""
    kept_types = {tensor.type for tensor in step.tensors if tensor.rows > 1}
    return StoredSource(model.source, kept_types, manifest.weights)
