"""The launcher's branches of a job's repo. `main` is left to the job, and keeps the layout of a run's folder."""

from plimsoll.hub.repo import Repo

FILES_BRANCH = "kaggle-files"
HEARTBEAT_BRANCH = "kaggle-heartbeat"


def claim(repo: Repo, folder: str) -> bool:
    """Make the branch exist, with nothing on it but `folder`. Tells whether anything had to go.

    A new branch starts as a copy of `main`, and the checkpoints on it could then never be pruned.
    """

    def clear(head: str) -> bool:
        inherited = [path for path in repo.files(head) if not path.startswith((f"{folder}/", ".gitattributes"))]
        if inherited:
            repo.commit("Drop what came from main", delete=inherited, parent=head)
        return bool(inherited)

    repo.create_branch()
    return repo.at_head(clear)
