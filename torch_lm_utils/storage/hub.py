"""One revision of a repository on the Hugging Face hub, through the hub's own cache."""

from pathlib import Path, PurePosixPath

from torch_lm_utils.progress import import_tqdm

_TIMEOUT_SECONDS = 10


class HubRepo:
    """Asks the hub once for the revision's commit and files, so a cached file costs no request.

    When the hub does not answer, the repository is what the cache holds of it.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        import_tqdm()
        from huggingface_hub import HfApi

        self._id, self._revision = repo_id, revision
        self._commit: str | None
        try:
            info = HfApi().model_info(repo_id, revision=revision, timeout=_TIMEOUT_SECONDS)
            self._commit, self._files = info.sha, {file.rfilename for file in info.siblings or ()}
        except Exception as error:  # Connection errors share no base across the hub client's versions.
            snapshot = self._cached_snapshot()
            if snapshot is None:
                raise self._unavailable(error) from error
            files = (path for path in snapshot.rglob("*") if path.is_file())
            self._commit = snapshot.name
            self._files = {path.relative_to(snapshot).as_posix() for path in files}

    def names_under(self, folder: str) -> list[str]:
        """The sorted files at any depth below `folder`, relative to it."""
        paths = map(PurePosixPath, self._files)
        return sorted(str(path.relative_to(folder)) for path in paths if path.is_relative_to(folder))

    def fetch(self, name: str) -> Path | None:
        """The file's path in its snapshot folder, or None if the repository lacks it."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import HfHubHTTPError

        if name not in self._files:
            return None
        cached = try_to_load_from_cache(self._id, name, revision=self._commit)
        if isinstance(cached, str):
            return Path(cached)
        try:
            # By branch, not by commit: only then does the cache learn which commit to use offline.
            return Path(hf_hub_download(self._id, name, revision=self._revision))
        except HfHubHTTPError as error:
            raise self._unavailable(error) from error

    def _cached_snapshot(self) -> Path | None:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(self._id, revision=self._revision, allow_patterns=[], local_files_only=True)
            )
        except (FileNotFoundError, ValueError):
            return None

    def _unavailable(self, error: Exception) -> FileNotFoundError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            cause = "is gated: accept its terms on its hub page, then log in with `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            cause = f"has no revision {self._revision!r} on the hub"
        elif isinstance(error, errors.HFValidationError) or (
            isinstance(error, errors.HfHubHTTPError)
            and getattr(error.response, "status_code", None) in (401, 403, 404)
        ):
            cause = (
                "is not a local path, and was not found on the hub: check the spelling, "
                "or log in with `hf auth login` if it is private"
            )
        else:
            reason = str(error).strip().partition("\n")[0]
            cause = f"is not a local path or in the hub cache, and the hub could not be reached ({reason})"
        return FileNotFoundError(f"{self._id} {cause}")


def blob_folders(folder: Path) -> list[Path]:
    """Where the hub cache's links in `folder` lead, if that is in a snapshot."""
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    # Newer clients link a repository's blobs on to a store that the whole cache shares.
    caches = [repository.parent for repository in repositories if repository.name.startswith("models--")]
    return [owner / "blobs" for owner in repositories + caches]
