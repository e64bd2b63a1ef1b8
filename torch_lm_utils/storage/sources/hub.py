"""One revision of a repository on the Hugging Face hub, through the hub's own cache."""

from contextlib import suppress
from pathlib import Path, PurePosixPath

from torch_lm_utils.progress import import_tqdm

_TIMEOUT_SECONDS = 10


class HubRepo:
    """Resolves the revision to a commit with one request, and downloads every file from that commit.

    A cached file needs no further request. If the hub does not answer, the cache stands in for it, with the
    commit that was last loaded for that revision.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        import_tqdm()
        from huggingface_hub import HfApi

        self._id, self._revision = repo_id, revision or "main"
        snapshot = self._cached_snapshot()
        try:
            info = HfApi().model_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS)
            self._commit, self._files = str(info.sha), {file.rfilename for file in info.siblings or ()}
        except Exception as error:  # Connection errors share no base across the hub client's versions.
            if snapshot is None:
                raise self._unavailable(error) from error
            if _refusal(error):  # The repository may have changed since access to it was lost.
                advice = "To use the cached copy, which may be old, set HF_HUB_OFFLINE=1"
                raise FileNotFoundError(f"{self._unavailable(error)}. {advice}") from error
            files = (path for path in snapshot.rglob("*") if path.is_file())
            self._commit = snapshot.name
            self._files = {path.relative_to(snapshot).as_posix() for path in files}
        self._recorded = self._commit in (self._revision, snapshot and snapshot.name)

    def names_under(self, folder: str) -> list[str]:
        """The sorted files at any depth below `folder`, relative to it."""
        paths = map(PurePosixPath, self._files)
        return sorted(str(path.relative_to(folder)) for path in paths if path.is_relative_to(folder))

    def fetch(self, name: str) -> Path | None:
        """The file's path in its snapshot folder, or None if the repository lacks it."""
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

        if name not in self._files:
            return None
        try:
            path = Path(hf_hub_download(self._id, name, revision=self._commit))
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            raise self._unavailable(error, name) from error
        if not self._recorded:
            self._recorded = True
            with suppress(OSError):  # Given a revision, the client records its commit for offline loads.
                hf_hub_download(self._id, name, revision=self._revision)
        return path

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(self._id, revision=self._revision, allow_patterns=[], local_files_only=True)
            )
        except (FileNotFoundError, ValueError):
            return None

    def _unavailable(self, error: Exception, name: str | None = None) -> FileNotFoundError:
        """The error that explains why the repository, or its file `name`, cannot be downloaded."""
        from huggingface_hub import errors

        status = _refusal(error)
        if isinstance(error, errors.GatedRepoError):
            cause = f"is gated ({status}): accept its terms on its hub page, then log in with `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"has no revision {self._revision!r} on the hub"
        elif status == 403:
            cause = (
                "is refused by the hub (403 Forbidden): check that your token may read it, "
                "and that no proxy blocks it"
            )
        elif status or isinstance(error, errors.HFValidationError):
            cause = (
                "is not a local path, and was not found on the hub: check the spelling, "
                "or log in with `hf auth login` if it is private"
            )
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            cause = f"is not a local path or in the hub cache, and the hub could not be reached ({reason})"
        return FileNotFoundError(f"{self._id} {cause}" + (f". The file needed is {name}" if name else ""))


def _refusal(error: BaseException) -> int | None:
    """The HTTP status with which the hub refused. Its client wraps some in an error about the connection."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return int(status)
    return _refusal(error.__cause__) if error.__cause__ else None


def blob_folders(folder: Path) -> list[Path]:
    """If `folder` is in a snapshot of the hub's cache, the folders that its symbolic links point into."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    # Newer clients link a repository's blobs on to a store that the whole cache shares.
    caches = [repository.parent for repository in repositories if repository.name.startswith("models--")]
    return [owner / "blobs" for owner in repositories + caches]
