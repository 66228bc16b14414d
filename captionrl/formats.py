"""The versions of what users store. Raising one needs a migration and a stored example in the tests."""

from pathlib import Path

from captionrl.errors import UserError

FORMAT_VERSIONS = {"checkpoint": 1, "run folder": 1, "feature store": 1, "study": 1, "export": 1}


def check_format(kind: str, version: object, path: Path) -> None:
    if not isinstance(version, int):
        raise UserError(f"{path} is not a captionrl {kind}.")
    if version > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{path} is a {kind} of format {version}, and this captionrl reads up to {FORMAT_VERSIONS[kind]}. "
            "Upgrade captionrl."
        )
