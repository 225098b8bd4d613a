"""`latest.json`: the one place that says which checkpoint a run continues from."""

from pydantic import Field

from plimsoll.store.records import Frozen, Record, RelativePath, Sha256

POINTER = "latest.json"


class Reference(Frozen):
    step: int = Field(ge=0)
    path: RelativePath
    manifest_sha256: Sha256


class Pointer(Reference, Record):
    run_id: str
    writer_id: str
    generation: int = Field(ge=1)
    """Only ever rises, also when a rollback lowers the step."""
    previous: Reference | None

    @property
    def reference(self) -> Reference:
        return Reference(step=self.step, path=self.path, manifest_sha256=self.manifest_sha256)
