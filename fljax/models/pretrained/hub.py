"""Fetching a model's files from the Hugging Face hub, and telling a file that it lacks from one out of reach."""

import contextlib
from http import HTTPStatus
from pathlib import Path

from fljax.errors import InputError, optional
from fljax.files import cache_dir, fingerprint


class Repository:
    """A model on the hub.

    Args:
        name: `OWNER/MODEL`, with an optional `@revision`.
        cached_only: Whether downloads are forbidden.
    """

    def __init__(self, name: str, cached_only: bool) -> None:
        self._hub = optional("huggingface_hub", "pretrained")
        self._errors = optional("huggingface_hub.errors", "pretrained")
        self._name, self._cached_only = name, cached_only
        self._repository, _, revision = name.partition("@")
        self._revision = revision or None
        self._snapshot: Path | None = None
        """The folder of this commit in the hub's cache, once a file has been found."""

    def find(self, file: str) -> Path | None:
        """A file, or None if the hub has said, now or earlier, that the model has none of this name."""
        errors = self._errors
        try:
            path = self._hub.hf_hub_download(
                self._repository, file, revision=self._revision, local_files_only=self._cached_only
            )
        except errors.HFValidationError:
            raise InputError(f"source '{self._name}' is neither a folder nor a hub name such as OWNER/MODEL.") from None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise self._refusal("the hub has no such model, or none that you have access to") from None
        except Exception as error:  # the library passes on those of its HTTP client
            if self._says_absent(error):
                self._note_absent(file)
            elif not self._known_absent(file):
                cause = (
                    "FLJAX_OFFLINE forbids downloads" if self._cached_only else f"the hub cannot be reached ({error})"
                )
                raise self._refusal(f"{cause}, so it is not known what its {file} holds, if it has one") from None
            return None
        self._snapshot = self._snapshot or Path(path).parent
        return Path(path)

    def _says_absent(self, error: Exception) -> bool:
        """A mirror may answer with a bare 404, which the library reports as it does an outage."""
        if isinstance(error, self._errors.LocalEntryNotFoundError):
            return getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND
        return isinstance(error, self._errors.EntryNotFoundError)

    def _mark(self, file: str) -> Path:
        """The library keeps such marks too, but not for every server."""
        commit = self._snapshot and self._snapshot.name
        return cache_dir() / "absent" / fingerprint([self._repository, commit, file])

    def _note_absent(self, file: str) -> None:
        if self._snapshot:
            with contextlib.suppress(OSError):  # then the hub is asked again
                self._mark(file).parent.mkdir(parents=True, exist_ok=True)
                self._mark(file).touch()

    def _known_absent(self, file: str) -> bool:
        cached = self._hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
        return self._mark(file).exists() or not isinstance(cached, str | None)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"source '{self._name}' is no folder here, and {cause}. Check the name and try again, or put the model's "
            f"files in a folder (`hf download {self._repository} --local-dir FOLDER` does so), and give that as the "
            "source."
        )
